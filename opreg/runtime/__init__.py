"""From an op and its operands to work that is checked and ready to run."""
