"""The ops that MXNet keeps under `nd.contrib`."""

from nd import op as _op
from nd.ndarray import NDArray
from nd.runtime.invoke import function_of as _function_of
from operators.composites import zipfian_candidates as _zipfian_candidates
from opreg.device.context import Context, as_context
from opreg.tools.reference import Namespace as _Namespace

_namespace = _Namespace(__name__, _function_of, ("_contrib_", "_"))
__getattr__, __dir__ = _namespace.find, _namespace.names


def rand_zipfian(
    true_classes: NDArray, num_sampled: int, range_max: int, ctx: Context | None = None
) -> tuple[NDArray, NDArray, NDArray]:
    """Draws candidates for a sampled softmax, from classes sorted by falling frequency.

    Class k below range_max has the probability log((k + 2) / (k + 1)) / log(range_max + 1).
    Gives the int64 classes drawn, with replacement, and the expected number of draws of each of
    true_classes and of each class drawn.
    """
    with as_context(ctx) as device:
        known = true_classes.as_in_context(device)
        return _zipfian_candidates(_op.random_uniform, known, num_sampled, range_max)
