"""Speed, as ratios to peers in one run. Each module is an area, and has a `rows()`."""
