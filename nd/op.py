"""A function for every registered op."""

from nd.runtime.invoke import function_of as _function_of
from opreg.tools.reference import KeptNamespace as _Namespace

_namespace = _Namespace(__name__, _function_of)
__getattr__, __dir__ = _namespace.find, _namespace.names
