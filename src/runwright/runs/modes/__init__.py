"""Multi-model runs. Each mode adds nodes to the run, asks them, and gives the final answer."""
