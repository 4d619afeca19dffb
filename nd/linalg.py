"""The ops that MXNet keeps under `nd.linalg`."""

from nd.runtime.invoke import function_of as _function_of
from opreg.tools.reference import Namespace as _Namespace

_namespace = _Namespace(__name__, _function_of, ("_linalg_",))
__getattr__, __dir__ = _namespace.find, _namespace.names
