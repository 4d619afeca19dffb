"""What each built-in operator means. Importing a module registers its ops."""

import pkgutil
from collections.abc import Iterator

_PACKAGES = ("updates", "schedules", "tensor", "layers")


def modules() -> Iterator[str]:
    """The modules that declare ops, in the order in which the registry searches them.

    They are found rather than listed, so that a new family is one new file.
    """
    for package in _PACKAGES:
        for module in pkgutil.iter_modules([f"{__path__[0]}/{package}"]):
            yield f"{__name__}.{package}.{module.name}"
