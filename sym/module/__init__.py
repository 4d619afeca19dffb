"""MXNet's `mx.mod`: a symbol with its parameters, its optimizer and the loops that train it."""

from sym.module.training import Module

__all__ = ["Module"]
