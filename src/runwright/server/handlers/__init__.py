"""The protocol's methods, in both generations: one module for each family."""
