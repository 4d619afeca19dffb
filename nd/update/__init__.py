"""The engine that steps every optimizer: parameters, their states and counts, and the kept call."""
