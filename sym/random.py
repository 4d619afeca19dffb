"""Random symbols, which draw anew at every run."""

from typing import Any

from opreg.core import parsers
from sym import op
from sym.graph.functions import SymbolNamespace as _SymbolNamespace
from sym.symbol import Symbol

__all__ = ["exponential", "multinomial", "randn", "shuffle"]

multinomial, shuffle = op.sample_multinomial, op.shuffle


def exponential(scale: float = 1.0, shape: Any = None, dtype: Any = None, **more: Any) -> Symbol:
    """Exponential values with mean scale."""
    rate = 1 / parsers.parsed("scale", parsers.Float(1e-300), scale)
    return op.random_exponential(lam=rate, shape=shape, dtype=dtype, **more)


def randn(*shape: int, **options: Any) -> Symbol:
    """normal(), with the sizes as arguments."""
    return op.random_normal(shape=shape or None, **options)


_namespace = _SymbolNamespace(__name__, ("_random_",))
__getattr__ = _namespace.find


def __dir__() -> list[str]:
    return sorted({*__all__, *_namespace.names()})
