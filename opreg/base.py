"""Where code written for MXNet looks for its error, and for a few types."""

import numpy as np

from opreg.core.errors import OpregError as MXNetError

__all__ = ["MXNetError", "integer_types", "numeric_types", "string_types"]

mx_real_t = np.float32
integer_types = (int, np.int32, np.int64)
numeric_types = (float, int, np.generic)
string_types = (str,)
