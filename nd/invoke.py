"""Calls an op on arrays."""

import functools
from collections.abc import Callable
from typing import Any

from nd.ndarray import NDArray, wrap
from opreg.binding import bind
from opreg.context import as_context
from opreg.dispatch import Plan, plan_for
from opreg.errors import OpregTypeError
from opreg.params import Params
from opreg.record import Op
from opreg.reference import dress, signature_of

MAX_REMEMBERED = 256


@functools.cache
def function_of(op: Op) -> Callable[..., Any]:
    """The op as a function on arrays."""
    remembered: dict[Any, tuple[Params, Plan]] = {}

    def function(*args: Any, out: Any = None, **keywords: Any) -> Any:
        # A training loop repeats its calls, so their binding, parsing and planning are kept.
        try:
            inputs = [array._storage for array in args]
            values = keywords.values()
            key: Any = (*keywords, *values, *map(type, values), *[each.spec for each in inputs])
            known = remembered.get(key)
        except (AttributeError, TypeError):
            key = known = None
        request = keywords.get("req", "write")
        if known:
            params, plan = known
        else:
            ctx = keywords.pop("ctx", None)
            keywords.pop("name", None)
            keywords.pop("req", None)
            params, _, declared, arrays = bind(op, args, keywords, lambda x: isinstance(x, NDArray))
            for item, array in zip(declared, arrays, strict=True):
                if array is None:
                    raise OpregTypeError(f"{op.name}: {item.name} must be given")
            inputs = [array._storage for array in arrays]
            plan = plan_for(op, params, [each.spec for each in inputs], as_context(ctx))
            if key and len(arrays) == len(args) and not all(item.on_cpu for item in declared):
                if len(remembered) >= MAX_REMEMBERED:
                    remembered.clear()
                remembered[key] = params, plan
        if out is not None:
            outs = out if isinstance(out, list | tuple) else [out]
            plan.run(params, inputs, [each._storage for each in outs], request)
            return out
        results = [wrap(storage) for storage in plan.run(params, inputs)[: plan.visible]]
        return results[0] if len(results) == 1 else results

    signature = signature_of(op, ("out", "req", "ctx"), inputs_required=True)
    return dress(function, op, "nd.op", signature)
