"""The symbolic front."""
