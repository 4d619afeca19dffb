"""Embedding tables, whose steps cost only as much as the rows that they touch."""
