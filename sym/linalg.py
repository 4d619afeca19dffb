"""The ops that MXNet keeps under `sym.linalg`."""

from sym.graph.functions import SymbolNamespace as _SymbolNamespace

_namespace = _SymbolNamespace(__name__, ("_linalg_",))
__getattr__, __dir__ = _namespace.find, _namespace.names
