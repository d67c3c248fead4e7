"""The planner: a model that solves a task with the user's tools, within a budget."""
