"""Scores answers to a suite of cases, to tell which mode, model or change is better."""
