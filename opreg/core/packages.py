"""Imports opreg's own short-named packages, and optional ones, with errors that help."""

import functools
import importlib
import importlib.util
from pathlib import Path
from types import ModuleType

from opreg.core.errors import OWN_PACKAGES, OpregImportError

_ROOT = Path(__file__).resolve().parents[2]


def import_own(name: str) -> ModuleType:
    """Imports a module, unless it is one of ours and a user's module has taken its name."""
    if (package := name.partition(".")[0]) in OWN_PACKAGES:
        check_not_shadowed(package)
    return importlib.import_module(name)


@functools.cache
def check_not_shadowed(package: str) -> None:
    found = importlib.util.find_spec(package)
    origin = found and (found.origin or next(iter(found.submodule_search_locations or ()), None))
    if origin and Path(origin).resolve().parent != _ROOT / package:
        raise OpregImportError(f"{origin} shadows opreg's package {package!r}; rename it")


def import_extra(name: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which of opreg's extras brings it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise OpregImportError(
            f"this needs {name}: install opreg with its extra, as in pip install '.[{extra}]'"
        ) from error
