"""What each built-in operator means. Importing a module registers its ops."""

import pkgutil
import sys
from collections.abc import Iterator, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder

from opreg.core.registry import declaring_built_ins

_PACKAGES = ("updates", "optimizers", "schedules", "tensor", "layers")


def modules() -> Iterator[str]:
    """The modules that declare ops, in the order in which the registry searches them.

    They are found rather than listed, so that a new family is one new file.
    """
    for package in _PACKAGES:
        for module in pkgutil.iter_modules([f"{__path__[0]}/{package}"]):
            yield f"{__name__}.{package}.{module.name}"


class _BuiltIns(MetaPathFinder):
    """Runs each module of this package as built in, whoever imports it.

    They declare ops with the same functions as users, for whom all built-in names are taken first.
    """

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path) if fullname.startswith(f"{__name__}.") else None
        if spec and (loader := spec.loader):
            loader.exec_module = declaring_built_ins()(loader.exec_module)  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _BuiltIns())
