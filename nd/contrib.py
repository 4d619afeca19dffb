"""The ops that MXNet keeps under `nd.contrib`."""

import inspect
from collections.abc import Callable
from typing import Any

from nd import op as _op
from nd.ndarray import NDArray
from nd.runtime.invoke import function_of as _function_of
from operators.composites import zipfian_candidates as _zipfian_candidates
from opreg.core.errors import OpregTypeError, OpregValueError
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


def _also_on_lists(name: str, arrays: str, numbers: str) -> Callable[..., Any]:
    """A multi_ op that also takes MXNet's arguments: a list of each kind of array, then numbers."""
    kinds = inspect.Parameter
    listed = [kinds(each, kinds.POSITIONAL_OR_KEYWORD) for each in f"{arrays} {numbers}".split()]
    out = kinds("out", kinds.POSITIONAL_OR_KEYWORD, default=None)
    signature = inspect.Signature([*listed, out, kinds("more", kinds.VAR_KEYWORD)])

    def update(*args: Any, **keywords: Any) -> Any:
        flat = _namespace.find(name)  # Not sooner: finding an op imports its module.
        if not isinstance(args[0] if args else keywords.get("weights"), list | tuple):
            return flat(*args, **keywords)
        try:
            given = signature.bind(*args, **keywords).arguments
        except TypeError as error:
            raise OpregTypeError(f"{name}: {error}") from None
        columns, more = [given.pop(each) for each in arrays.split()], given.pop("more", {})
        if len({*map(len, columns)}) > 1:
            raise OpregValueError(f"{name}: the lists of arrays differ in length")
        more.pop("size", None)
        if "lamb" in name:
            given["learning_rates"] = given.pop("lrs")
        return flat(*(a for group in zip(*columns, strict=True) for a in group), **given, **more)

    update.__name__, update.__doc__ = name, f"nd.{name}, which also takes {signature}."
    return update


_MOMENTS = "weights grads mean var"
_ADAMW, _LAMB = "rescale_grad lrs wds etas", "step_count lrs wds"
multi_adamw_update = _also_on_lists("multi_adamw_update", _MOMENTS, _ADAMW)
multi_mp_adamw_update = _also_on_lists("multi_mp_adamw_update", f"{_MOMENTS} weights32", _ADAMW)
multi_lamb_update = _also_on_lists("multi_lamb_update", _MOMENTS, _LAMB)
multi_mp_lamb_update = _also_on_lists("multi_mp_lamb_update", f"{_MOMENTS} weights32", _LAMB)
