"""Symbols as MXNet's JSON. docs/files.md describes the dialects and what opreg adds."""

from sym.serialization.reading import from_json
from sym.serialization.writing import to_json

__all__ = ["from_json", "to_json"]
