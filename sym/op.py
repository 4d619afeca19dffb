"""A function on symbols for every registered op."""

from sym.graph.functions import SymbolNamespace as _SymbolNamespace

_namespace = _SymbolNamespace(__name__)
__getattr__, __dir__ = _namespace.find, _namespace.names
