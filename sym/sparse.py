"""The ops that MXNet keeps under sparse, and all others too."""

from sym.graph.functions import SymbolNamespace as _SymbolNamespace

_namespace = _SymbolNamespace(__name__, ("_sparse_", ""))
__getattr__, __dir__ = _namespace.find, _namespace.names
