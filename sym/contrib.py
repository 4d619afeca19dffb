"""The ops that MXNet keeps under contrib."""

from operators.composites import zipfian_candidates as _zipfian_candidates
from sym import op as _op
from sym.graph.functions import SymbolNamespace as _SymbolNamespace
from sym.symbol import Symbol

_namespace = _SymbolNamespace(__name__, ("_contrib_", "_"))
__getattr__, __dir__ = _namespace.find, _namespace.names


def rand_zipfian(
    true_classes: Symbol, num_sampled: int, range_max: int
) -> tuple[Symbol, Symbol, Symbol]:
    """As nd.contrib.rand_zipfian: the classes drawn, and two arrays of expected counts."""
    return _zipfian_candidates(_op.random_uniform, true_classes, num_sampled, range_max)
