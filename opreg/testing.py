"""Checks that an op keeps the promises of its record."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

import nd
import sym
from nd.ndarray import NDArray, storage_of, wrap
from nd.runtime.calls import Resolver
from nd.runtime.invoke import function_of
from opreg.core.dtypes import FLOAT64, is_float, named, spacing
from opreg.core.errors import OpregError, OpregTypeError, OpregValueError, did_you_mean
from opreg.core.inference import SHAPE, TYPE, Aspect, Conflict, describe, refine, size_of
from opreg.core.params import MODE
from opreg.core.record import COUNT, Op, WhenGiven
from opreg.core.registry import get_op
from opreg.device.context import CPU
from opreg.device.randomness import seeded
from opreg.kernel.backends import cpu_backend
from opreg.kernel.expression import Axes
from opreg.kernel.matrices import dtype_in_memory
from opreg.rules.update_rule import GRADIENT, LAZY, UpdateRule
from opreg.rules.update_runners import EveryRowUpdate, ListedRowsUpdate
from opreg.storage import Dense, RowSparse, empty
from sym.symbol import compose

__all__ = ["CheckError", "check_op"]

_SHAPE = (5, 7)  # Its 35 elements fill some vectors and leave a tail.


class CheckError(OpregError, AssertionError):
    """An op has failed one of check_op's checks.

    Example:
        >>> @mx.elementwise_op(gradient=lambda forward, grad: [grad])  # A factor of 2 is missing.
        ... def doubled(x: mx.Tensor):
        ...     return 2 * x
        >>> mx.testing.check_op("doubled")
        Traceback (most recent call last):
        opreg.testing.CheckError: doubled fails the gradient check: ...
    """


def check_op(
    op: Any, inputs: Sequence[Any] | None = None, *, skip: Collection[str] = (), **params: Any
) -> None:
    """Calls an op in many ways, and raises `CheckError` at the first that shows a fault.

    - "inference": what is inferred, from all or part of the inputs, is what the op computes.
    - "writes": it fills its outputs, and changes and reads only the inputs that it says it does.
    - "backends": compiled kernels, a GPU's too, agree with NumPy.
    - "sparse": an update on a row_sparse gradient is the dense one or, if it is lazy, that on the
      listed rows alone.
    - "fronts": `sym` agrees with `nd`, in outputs, states and gradients.
    - "gradient": the gradient agrees with finite differences, so keep inputs away from kinks.

    Args:
        op: A name, an `Op`, or a rule that `update_op` has returned.
        inputs: NumPy arrays or NDArrays, which are not changed. For update ops and elementwise ops
            they can be left out.
        skip: The checks to leave out, such as "gradient" for a loss that defines its own.
        **params: The op's parameters.

    Example:
        >>> mx.testing.check_op("signum_update", lr=0.1, momentum=0.9)
        >>> mx.testing.check_op("dot", [np.ones((2, 3)), np.ones((3, 4))])
    """
    op = get_op(op) if isinstance(op, str) else getattr(op, "op", op)
    if not isinstance(op, Op):
        raise OpregTypeError(f"check_op takes an op or its name, not {type(op).__name__}")
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if unknown := skipped - _CHECKS.keys():
        name = unknown.pop()
        raise OpregValueError(f"there is no check {name!r}{did_you_mean(name, _CHECKS)}")
    if inputs is None:
        params = dict.fromkeys(_flags(op), False) | params
    for arrays in _invented(op, params) if inputs is None else [inputs]:
        trial = _Trial(op, arrays, params)
        for name, check in _CHECKS.items():
            try:
                if name not in skipped:
                    check(trial)
            except OpregError as error:
                raise CheckError(f"{op.name} fails the {name} check: {error}") from error


def _flags(op: Op) -> list[str]:
    """The parameters that say which optional inputs there are. Given those, none needs a None."""
    return [item.when.flag for item in op.inputs if isinstance(item.when, WhenGiven)]


def _invented(op: Op, keywords: dict[str, Any]) -> Iterator[list[Any]]:
    """Values between 0 and 1, where most formulas are smooth. An update gets both gradients."""
    if op.inputs and op.rule is None:
        raise OpregTypeError(f"check_op cannot invent inputs for {op.name}; give some")
    params = op.parse({COUNT: 3, **keywords} if COUNT in op.params_by_name else keywords)
    updates = isinstance(op.rule, UpdateRule) and len(op.inputs) > GRADIENT
    rng, unknown = np.random.default_rng(0), [None] * len(op.outputs_for(params))
    tried = [_SHAPE, (4, *_SHAPE)] if updates and op.rule.stacked else [_SHAPE]
    for shape in tried:
        known: list[Any] = [None if at else shape for at, _ in enumerate(op.inputs_for(params))]
        shapes, _ = refine(SHAPE, op, params, known, unknown)
        arrays = [nd.array(rng.uniform(0.2, 0.8, each or shape)) for each in shapes]
        if LAZY in params:
            arrays[GRADIENT] -= 0.5
        yield arrays
        stypes = ["row_sparse" if at == GRADIENT else "default" for at in range(len(arrays))]
        if updates and op.infer_storage(params, stypes):
            rows = nd.sparse.row_sparse_array((arrays[GRADIENT][:2], [1, 3]), shape=shape)
            yield [*arrays[:GRADIENT], rows, *arrays[GRADIENT + 1 :]]


class _Trial:
    """One call of an op, which can be run again and again from the same values."""

    def __init__(self, op: Op, inputs: Sequence[Any], keywords: dict[str, Any]) -> None:
        self.op = op
        self.params, self.plan, arrays = Resolver(op).resolve(inputs, keywords)
        self.inputs = [wrap(storage_of(array)).copy() for array in arrays]
        self.names = [item.name for item in self.plan.call.declared]
        self.keywords = {key: value for key, value in keywords.items() if key not in self.names}
        self.keywords |= {flag: self.params[flag] for flag in _flags(op)}
        self.count = sum(each is not None for each in inputs)
        self.wanted = [
            at
            for at, item in enumerate(self.plan.call.declared)
            if op.gradient and is_float(self.plan.call.inputs[at].dtype) and not item.mutated
        ]
        """The inputs that have a gradient."""

    def copies(self) -> list[NDArray]:
        return [array.copy() for array in self.inputs]

    def arguments(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        by_name = dict(zip(self.names[self.count :], inputs[self.count :], strict=True))
        return inputs[: self.count], self.keywords | by_name

    def run(self, inputs: Sequence[NDArray], **options: Any) -> list[NDArray]:
        args, keywords = self.arguments(inputs)
        with seeded(0), nd.autograd.predict_mode():
            results = function_of(self.op)(*args, **keywords, **options)
        return results if isinstance(results, list) else [results]

    def outcome(self, outputs: Sequence[NDArray], inputs: Sequence[NDArray]) -> dict[str, NDArray]:
        """The outputs and the states, by name."""
        visible = self.op.outputs_for(self.params)[: self.plan.visible]
        states = {self.names[at]: inputs[at] for at in self.plan.mutated}
        return dict(zip(visible, outputs, strict=False)) | states

    def expected(self) -> dict[str, NDArray]:
        inputs = self.copies()
        return self.outcome(self.run(inputs), inputs)

    def differentiate(self, inputs: Sequence[NDArray]) -> tuple[list[NDArray], list[NDArray]]:
        """Arbitrary gradients for the outputs, and those of the wanted inputs that follow."""
        variables = [inputs[at] for at in self.wanted]
        for array in variables:
            array.attach_grad(stype="default")
        with nd.autograd.record():
            outputs = self.run(inputs)
        rng = np.random.default_rng(1)
        heads = [nd.array(rng.uniform(0.5, 1.5, o.shape), o.ctx, o.dtype) for o in outputs]
        return heads, nd.autograd.grad(outputs, variables, heads)


def _precision(*arrays: NDArray) -> float:
    """The spacing, near 1, of the coarsest float type among some arrays."""
    dtypes = [storage_of(array).spec.dtype for array in arrays]
    return max(map(spacing, filter(is_float, dtypes)), default=0.0)


def _values(array: NDArray) -> Any:
    return array.asnumpy().astype(FLOAT64)


def _compare(
    found: dict[str, NDArray], expected: dict[str, NDArray], how: str, precision: float = 0.0
) -> None:
    """Leaves room for rounding, which differs with the order of a sum and with the back end."""
    for name, wanted in expected.items():
        array = found[name]
        if (array.shape, array.dtype) != (wanted.shape, wanted.dtype):
            specs = storage_of(array).spec, storage_of(wanted).spec
            raise CheckError(f"{how}, {name} is {specs[0]} instead of {specs[1]}")
        got, want = _values(array), _values(wanted)
        room = min(64 * max(_precision(wanted), precision), 0.02)
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        wrong = ~np.isclose(got, want, rtol=room, atol=room * scale, equal_nan=True)
        if wrong.any():
            raise CheckError(f"{how}, {name} has {got[wrong][0]:g} instead of {want[wrong][0]:g}")


def _check_inference(trial: _Trial) -> None:
    trial.expected()  # Raises if the op computes other shapes than were inferred.
    inputs, outputs = [storage_of(array).spec for array in trial.inputs], trial.plan.outputs
    names = [*trial.names, *trial.op.outputs_for(trial.params)]
    layouts = getattr(trial.op.rule, "inputs", ())
    narrow = {each.name for each in layouts if each.axes is not Axes.ELEMENT}
    for aspect in (SHAPE, TYPE):
        truth = [getattr(spec, aspect.noun) for spec in (*inputs, *outputs)]
        for known in _partial_views(aspect, truth, len(inputs)):
            found = refine(
                aspect, trial.op, trial.params, known[: len(inputs)], known[len(inputs) :]
            )
            for name, deduced, true in zip(names, [*found[0], *found[1]], truth, strict=True):
                # A type may be a default, which is taken only where nothing tells otherwise.
                # So may the shape of a state per row or column, which can keep axes of size 1.
                if aspect is TYPE or (
                    name in narrow and deduced and size_of(deduced) == size_of(true)
                ):
                    continue
                if not _fits(deduced, true):
                    raise CheckError(
                        f"from the shapes {describe(known)}, {name} is inferred as "
                        f"{describe(deduced)}, but is {true}"
                    )


def _partial_views(aspect: Aspect, truth: list[Any], inputs: int) -> Iterator[list[Any]]:
    """All there is to know, then nothing, then all but one input or one of its sizes."""
    yield truth
    yield [None] * len(truth)
    for at, value in enumerate(truth[:inputs]):
        blurred = [(None, *value[1:])] if aspect is SHAPE and value else []
        for partial in (None, *blurred):
            yield [*truth[:at], partial, *truth[at + 1 :]]


def _fits(deduced: Any, true: Any) -> bool:
    try:
        SHAPE.merge(deduced, true)
    except Conflict:
        return False
    return True


def _check_writes(trial: _Trial) -> None:
    expected, declared = trial.expected(), trial.plan.call.declared
    for filler in (0, 1):
        inputs, outputs = trial.copies(), [wrap(empty(spec)) for spec in trial.plan.outputs]
        unread = [array for array, item in zip(inputs, declared, strict=True) if item.shape_only]
        for array in (*outputs, *unread):
            if isinstance(storage_of(array), Dense):
                array[...] = filler
        trial.run(inputs, out=outputs[: trial.plan.visible])
        how = f"with {filler} in out and in any shape-only input"
        _compare(trial.outcome(outputs, inputs), expected, how)
        for item, array, before in zip(declared, inputs, trial.inputs, strict=True):
            same = array.asnumpy().tobytes() == before.asnumpy().tobytes()
            if not (same or item.mutated or item.shape_only):
                raise CheckError(f"it changes {item.name}, which is not declared as mutated")
    inputs = trial.copies()
    if inputs and [storage_of(inputs[0]).spec] == trial.plan.outputs and not declared[0].mutated:
        outputs = trial.run(inputs, out=inputs[0])
        _compare(trial.outcome(outputs, inputs), expected, f"with out={trial.names[0]}")


def _check_backends(trial: _Trial) -> None:
    inputs = [array.copyto(CPU) for array in trial.inputs] if trial.op.rule else trial.copies()
    with cpu_backend("numpy"), seeded(0):
        params, plan, _ = Resolver(trial.op).resolve(*trial.arguments(inputs))
        outputs = [wrap(storage) for storage in plan.run(params, [*map(storage_of, inputs)])]
    expected, how = trial.outcome(outputs, inputs), "compiled, against NumPy"
    _compare(trial.expected(), expected, how, _inner_precision(trial))


def _inner_precision(trial: _Trial) -> float:
    """The spacing of the coarsest type that a rule rounds to on its way."""
    keys = (key for stage in getattr(trial.plan.runner, "stages", ()) for key in stage.keys)
    return max((spacing(named(name)) for name in map(dtype_in_memory, keys) if name), default=0.0)


def _check_sparse(trial: _Trial) -> None:
    stypes, runner = [array.stype for array in trial.inputs], trial.plan.runner
    wanted = ["default", "row_sparse", *["default"] * (len(stypes) - 2)]
    if not isinstance(runner, EveryRowUpdate | ListedRowsUpdate) or stypes != wanted:
        return
    inputs, how = [array.tostype("default").copy() for array in trial.inputs], "the dense update"
    gradient = storage_of(trial.inputs[GRADIENT])
    if isinstance(runner, ListedRowsUpdate) and isinstance(gradient, RowSparse):
        rows, how = wrap(gradient.rows), "a dense update of the listed rows"
        layouts = enumerate(trial.op.rule.present(trial.params))
        cut = {at for at, each in layouts if each.axes in (Axes.ROW, Axes.ELEMENT)}
        parts = [array[rows] if at in cut else array for at, array in enumerate(inputs)]
        trial.run(parts, out=parts[0])
        for at in cut:
            inputs[at][rows] = parts[at]
    else:
        trial.run(inputs, out=inputs[0])
    expected = trial.outcome(inputs[:1], inputs)
    _compare(trial.expected(), expected, f"against {how}", _inner_precision(trial))


def _check_fronts(trial: _Trial) -> None:
    inputs = dict(zip(trial.names, trial.copies(), strict=True))
    args, keywords = trial.arguments([sym.var(name) for name in inputs])
    is_train = keywords.pop(MODE, False)
    symbol = compose(trial.op, trial.op.name, args, keywords)
    wanted = {trial.names[at]: trial.inputs[at] for at in trial.wanted}
    grads = {name: nd.zeros(a.shape, a.ctx, a.dtype) for name, a in wanted.items()}
    executor = symbol.bind(trial.plan.call.ctx, inputs, grads or None)
    with seeded(0):
        outputs = executor.forward(is_train)
    _compare(trial.outcome(outputs, [*inputs.values()]), trial.expected(), "in sym, against nd")
    if grads:
        heads, gradients = trial.differentiate(trial.copies())
        executor.backward(heads)
        _compare(grads, dict(zip(grads, gradients, strict=True)), "in sym's gradient, against nd's")


def _check_gradient(trial: _Trial) -> None:
    """Compares one slope for each input, along a random direction, in float64 if the op can."""
    if not trial.wanted:
        return
    inputs = trial.copies()
    with contextlib.suppress(OpregTypeError):
        wide = [a.astype(FLOAT64) if _precision(a) else a for a in inputs]
        trial.run([array.copy() for array in wide])
        inputs = wide
    heads, gradients = trial.differentiate([array.copy() for array in inputs])
    step, rng = _precision(*inputs, *heads) ** (1 / 3), np.random.default_rng(2)
    for at, gradient in zip(trial.wanted, gradients, strict=True):
        values, slopes = _values(inputs[at]), _values(gradient)
        if (values == values.round()).all() and not slopes.any():
            continue  # These are indices or labels, which must stay whole.
        shift = step * rng.uniform(0.5, 1, storage_of(inputs[at]).buffer().shape)
        shift *= rng.choice([-1, 1], shift.shape)
        (low, below), (high, above) = (_shifted(trial, inputs, at, s) for s in (-shift, shift))
        terms = [slopes * (high - low)]
        terms += [_values(h) * (b - a) for h, a, b in zip(heads, above, below, strict=True)]
        curvature = min(10 * step, 0.05) * sum(np.abs(term).sum() for term in terms)
        rounding = 4 * step**3 * sum(np.abs(output).sum() for output in above)
        if not abs(sum(term.sum() for term in terms)) <= curvature + rounding:
            claimed, measured = terms[0].sum(), -sum(term.sum() for term in terms[1:])
            raise CheckError(
                f"along one direction of {trial.names[at]}, the gradient gives the slope "
                f"{claimed / (2 * step):g}, but differences give {measured / (2 * step):g}"
            )


def _shifted(trial: _Trial, inputs: list[NDArray], at: int, shift: Any) -> tuple[Any, list[Any]]:
    """One input with its stored values moved, and the outputs that it gives."""
    inputs = [array.copy() for array in inputs]
    stored = getattr(inputs[at], "data", inputs[at])
    stored[...] = _values(stored) + shift
    return _values(inputs[at]), [_values(output) for output in trial.run(inputs)]


_CHECKS = {
    "inference": _check_inference,
    "writes": _check_writes,
    "backends": _check_backends,
    "sparse": _check_sparse,
    "fronts": _check_fronts,
    "gradient": _check_gradient,
}
