"""Where code written for MXNet looks for its error."""

from opreg.core.errors import OpregError as MXNetError

__all__ = ["MXNetError"]
