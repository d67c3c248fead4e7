"""For a runner of your own."""
