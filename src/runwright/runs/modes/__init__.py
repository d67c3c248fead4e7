"""Multi-model runs. Each mode adds nodes to the run, asks their models, and returns the answer."""
