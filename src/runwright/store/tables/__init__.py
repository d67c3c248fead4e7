"""The tables, in one module for each area. Every row has an owner."""
