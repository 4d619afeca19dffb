"""A function on arrays whose gradient the user writes."""

from __future__ import annotations

from typing import Any

from nd.arrays.handle import storage_of, wrap
from nd.runtime import tape
from opreg.core.errors import OpregRuntimeError, OpregValueError
from opreg.core.gradient import Forward
from opreg.core.params import Params
from opreg.core.record import Input, Op


class Function:
    """A function on arrays whose gradient you write yourself.

    Subclass it with `forward` and `backward`, and call a new instance for each use. `create_graph`
    cannot pass through it.

    Example:
        >>> class RoundStraightThrough(mx.autograd.Function):
        ...     def forward(self, x):
        ...         return x.round()
        ...
        ...     def backward(self, grad):
        ...         return grad
        >>> x = nd.array([0.3])
        >>> x.attach_grad()
        >>> with mx.autograd.record():
        ...     y = 3 * RoundStraightThrough()(x)
        >>> y.backward()
        >>> float(y), float(x.grad)
        (0.0, 3.0)
    """

    saved_tensors: tuple[Any, ...] = ()
    _recorded = False

    def save_for_backward(self, *arrays: Any) -> None:
        """Keeps arrays, as `saved_tensors`."""
        self.saved_tensors = arrays

    def forward(self, *inputs: Any) -> Any:
        """The output, or a tuple of them. Nothing in it is recorded."""
        raise NotImplementedError

    def backward(self, *output_grads: Any) -> Any:
        """The gradient of the input, or a tuple with one for each input."""
        raise NotImplementedError

    def __call__(self, *inputs: Any) -> Any:
        if self._recorded:
            raise OpregRuntimeError(f"this {type(self).__name__} has been used; make another")
        specs = [storage_of(array).spec for array in inputs]
        entries = [tape.entry_of(array) for array in inputs]
        with tape.switched(recording=False):
            result = self.forward(*inputs)
        if not (tape.mode.recording and any(map(tape.is_tracked, inputs))):
            return result
        self._recorded = True
        several = isinstance(result, list | tuple)
        # New handles, since an output may be an input, and a saved one would close a cycle.
        outputs = [wrap(storage_of(array)) for array in (result if several else [result])]
        params = Params({"function": self, "specs": specs, "count": len(outputs)})
        tape.record_call(_CUSTOM, params, entries, outputs)
        return tuple(outputs) if several else outputs[0]


def _gradient(forward: Forward, *heads: Any) -> list[Any]:
    name = type(forward.function).__name__
    if tape.mode.recording:
        raise OpregRuntimeError(f"{name}.backward is not recorded, so create_graph cannot pass it")
    result = forward.function.backward(*heads)
    gradients = list(result) if isinstance(result, list | tuple) else [result]
    found = [storage_of(gradient).spec.but(stype="default") for gradient in gradients]
    if found != [spec.but(stype="default") for spec in forward.specs]:
        raise OpregValueError(f"{name}.backward gives {found} for the inputs {forward.specs}")
    return gradients


_CUSTOM = Op(
    name="a Function",
    inputs=(),
    list_inputs=lambda params: [Input(f"arg{at}") for at in range(len(params.specs))],
    outputs=lambda params: ["output"] * params.count,
    compute={},
    gradient=_gradient,
)
