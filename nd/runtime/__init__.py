"""Calls ops on arrays, and records the calls for autograd."""
