"""Where code written for MXNet looks for its error."""

from opreg.errors import OpregError as MXNetError

__all__ = ["MXNetError"]
