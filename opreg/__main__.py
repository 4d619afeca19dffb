"""Serves `python -m opreg`."""

import sys

from opreg.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
