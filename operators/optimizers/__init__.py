"""The optimizers with parameter groups, one file each: its rule, and its declaration.

Those that PyTorch has keep its options, its states' names and its numbers. In their rules, an
option that is None is left out of the kernel.
"""
