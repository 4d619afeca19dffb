"""The ops that MXNet keeps under contrib."""

from sym.graph.functions import SymbolNamespace as _SymbolNamespace

_namespace = _SymbolNamespace(__name__, ("_contrib_", "_"))
__getattr__, __dir__ = _namespace.find, _namespace.names
