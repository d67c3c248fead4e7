"""The tables, one module an area. Every row has an owner."""
