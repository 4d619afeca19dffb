"""Arithmetic, reductions, shapes, indexing and products."""
