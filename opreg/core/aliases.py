"""Lets modules be imported under other names, as the same objects."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from opreg.core.packages import import_own


class Aliases(MetaPathFinder, Loader):
    """Serves `import PACKAGE.NAME`, and whatever lies below it, from a table of real names.

    It must come first in sys.meta_path, or a submodule's file would be run a second time.
    """

    def __init__(self, package: str, real_names: Mapping[str, str]) -> None:
        self.real_names = {f"{package}.{name}": real for name, real in real_names.items()}

    def find_spec(
        self, fullname: str, path: object = None, target: object = None
    ) -> ModuleSpec | None:
        top = ".".join(fullname.split(".")[:2])
        if self.real_names.get(top, top) == top:
            return None
        real = self.real_names[top] if fullname == top else _submodule(fullname)
        return ModuleSpec(fullname, self, loader_state=real) if real else None

    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever it then finds in sys.modules."""
        if spec := module.__spec__:
            sys.modules[spec.name] = import_own(spec.loader_state)


def _submodule(alias: str) -> str | None:
    """The real name of a package's file, or of another library's module that it offers."""
    above, _, name = alias.rpartition(".")
    package = importlib.import_module(above)
    offered = getattr(package, name) if name in getattr(package, "__all__", ()) else None
    if isinstance(offered, ModuleType):
        return offered.__name__
    real = f"{package.__name__}.{name}"
    return real if importlib.util.find_spec(real) else None
