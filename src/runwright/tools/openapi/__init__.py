"""Offers the operations of an OpenAPI spec as tools."""
