"""Parameter parsers. Each takes a Python value, or MXNet's text for it."""

from opreg.core.parsers import Bool, Choice, DataType, Float, Int, Optional, Text, Tuple

__all__ = ["Bool", "Choice", "DataType", "Float", "Int", "Optional", "Text", "Tuple"]
