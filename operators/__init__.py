"""What each built-in operator means. Importing this package registers them all."""

import importlib
import pkgutil

# Found rather than listed, so that a new family is one new file.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
