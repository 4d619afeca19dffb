"""The record of an op, the registry, parameters, inference and errors."""
