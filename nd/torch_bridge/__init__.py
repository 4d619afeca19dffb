"""Lets kernels work on PyTorch's tensors, on its threads and streams."""

from opreg.core.packages import import_extra

# Before the modules that need PyTorch, so that its absence is explained.
import_extra("torch", "torch")
