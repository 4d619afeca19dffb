"""Special functions that no kernel has. They come from scipy.special, or its CuPy twin."""

import importlib
import math
from typing import Any

import numpy as np

from operators.tensor.common import Data, wide
from opreg import Array, array_op, per_input
from opreg.core.gradient import Gradient
from opreg.core.inference import same_float_type


def _special(name: str, doc: str, gradient: Gradient | None) -> None:
    @array_op(name, doc=doc, gradient=gradient, infer_type=same_float_type)
    def function(xp: Any, data: Data) -> Array:
        library = importlib.import_module("scipy.special" if xp is np else "cupyx.scipy.special")
        return getattr(library, name.lstrip("_"))(wide(data))


_special(
    "gamma",
    "The gamma function, which extends the factorial of x - 1.",
    per_input(lambda f, grad: grad * f.output * f.ops._digamma(f.data)),
)
_special(
    "gammaln",
    "The logarithm of the gamma function's absolute value.",
    per_input(lambda f, grad: grad * f.ops._digamma(f.data)),
)
_special("_digamma", "The derivative of gammaln.", None)
_special(
    "erfinv",
    "Inverts erf.",
    per_input(lambda f, grad: grad * f.output.square().exp() * (math.sqrt(math.pi) / 2)),
)
