"""Where all guest code runs: cells, plans and checks."""
