"""Reads and writes the parts of a dense array that a key selects.

Keys mean what they do in NumPy. As in MXNet, a single element has the shape (1,), and only a
contiguous selection shares memory.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nd.arrays.conversion import require_exact, store, values_of
from nd.arrays.handle import Handle, wrap
from nd.runtime import tape
from opreg.core.dtypes import INT64, is_float
from opreg.core.errors import OpregIndexError, OpregValueError
from opreg.core.inference import Shape
from opreg.device.context import CPU, activated, array_module, moved
from opreg.storage import Dense, RowSparse, Spec, refuse_rounded, zeros


class Selection(NamedTuple):
    """A checked key. It ends in an ellipsis or holds one, so it never selects a bare scalar."""

    key: tuple[Any, ...]
    basic: bool
    """It holds no index array."""


def select(key: Any, spec: Spec) -> Selection:
    """Checks a key against an array, and puts copies of its index arrays on the array's device."""
    parts = [_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    spans = [_span(part) for part in parts]
    if not any(part is ... for part in parts):
        parts.append(...)
        spans.append(0)
    if sum(part is ... for part in parts) > 1 or sum(spans) > len(spec.shape):
        raise OpregIndexError(f"there are too many indices for an array of shape {spec.shape}")
    axis = 0
    checked: list[Any] = []
    for part, span in zip(parts, spans, strict=True):
        if isinstance(part, int | np.ndarray):
            checked += _within(part, spec.shape[axis : axis + span], axis)
        else:
            checked.append(part)
        axis += len(spec.shape) - sum(spans) if part is ... else span
    shapes = [part.shape for part in checked if isinstance(part, np.ndarray)]
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        raise OpregIndexError(f"index arrays of shapes {shapes} do not broadcast") from None
    placed = (moved(part, spec.ctx) if isinstance(part, np.ndarray) else part for part in checked)
    return Selection(tuple(placed), not shapes)


def _part(part: Any) -> Any:
    if part is None or part is ... or type(part) is int:
        return part
    try:
        if isinstance(part, slice):
            fields = (part.start, part.stop, part.step)
            part = slice(*[None if field is None else operator.index(field) for field in fields])
            part.indices(0)
            return part
        values = moved(values_of(part), CPU)
    except (TypeError, ValueError) as error:
        raise OpregIndexError(f"{part!r:.80} is not an index: {error}") from None
    if values.dtype.kind == "b":
        if not values.ndim:
            raise OpregIndexError("a single bool is not an index")
        return values
    with np.errstate(all="ignore"):
        whole = values.astype(INT64)
        if (is_float(values.dtype) or values.dtype.kind == "u") and (whole != values).any():
            raise OpregIndexError(f"{values[whole != values][0]} is not a whole number in range")
    refuse_rounded(values)
    return whole if whole.ndim else int(whole)


def _span(part: Any) -> int:
    """How many axes a part of a key uses up."""
    if isinstance(part, np.ndarray) and part.dtype.kind == "b":
        return part.ndim
    return int(part is not None and part is not ...)


def _within(part: Any, sizes: Shape, axis: int) -> list[Any]:
    """Checks the range here, since CuPy would wrap around. A mask becomes index arrays."""
    if isinstance(part, int):
        extremes = [part]
    elif part.dtype.kind != "b":
        extremes = [part.min(), part.max()] if part.size else []
    elif part.shape == sizes:
        return list(part.nonzero())
    else:
        raise OpregIndexError(f"a mask of shape {part.shape} does not fit axes of sizes {sizes}")
    for index in extremes:
        if not -sizes[0] <= index < sizes[0]:
            raise OpregIndexError(f"index {index} is outside axis {axis}, of size {sizes[0]}")
    return [part]


def get_item(array: Handle, key: Any) -> Any:
    return _gathered(array, select(key, array._storage.spec))


def _gathered(array: Handle, selection: Selection) -> Any:
    source: Dense = array._storage
    spec = source.spec
    with activated(spec.ctx):
        part = source.array[selection.key]
        shape = part.shape
        if spec.shape and not shape:
            part = part.reshape(1)
        if not selection.basic:
            storage = Dense.adopt(part)
        else:
            storage = source.view(part) if part.flags.c_contiguous else Dense.copy_of(part)
    return tape.linked(array, wrap(storage), transpose_of(selection, shape, spec))


def transpose_of(selection: Selection, shape: Shape, spec: Spec) -> Callable[[Any], Any]:
    """The gradient of selecting elements, of some shape, from an array with this spec."""
    return lambda grad: _scattered(grad, selection, shape, spec.but(stype="default"))


def _scattered(grad: Handle, selection: Selection, shape: Shape, spec: Spec) -> Any:
    """Zeros, with grad added at the selected elements."""
    with activated(spec.ctx):
        values = grad._storage.to_dense().reshape(shape)
        if selection.basic:
            result: Any = zeros(spec)
            result.array[selection.key] = values
        else:  # An element may be selected twice, and the rows of a RowSparse sum their repeats.
            cells = array_module(spec.ctx).arange(spec.size, dtype=INT64).reshape(spec.shape)
            ids = cells[selection.key].reshape(-1)
            summed = RowSparse.from_parts(values.reshape(-1), ids, (spec.size,))
            result = Dense.adopt(summed.to_dense().reshape(spec.shape))
    return tape.linked(grad, wrap(result), lambda outer: _gathered(outer, selection))


def set_item(array: Handle, key: Any, value: Any) -> None:
    target: Dense = array._storage
    selection, values = select(key, target.spec), values_of(value)
    tape.require_untracked("assignment", array, value)
    require_exact(values, target.spec.dtype)
    shape = _shape_of(selection, target.spec)
    given, spare = values.shape, max(values.ndim - len(shape), 0)
    sizes = zip(reversed(given), reversed(shape), strict=False)
    if math.prod(given[:spare]) != 1 or any(size not in (1, wanted) for size, wanted in sizes):
        raise OpregValueError(f"values of shape {given} do not fit a selection of shape {shape}")
    with activated(target.spec.ctx):
        key, values = selection.key, moved(values, target.spec.ctx).reshape(given[spare:])
        if not (selection.basic or target.spec.ctx is CPU or values.size <= 1):
            key, values = _last_of_repeats(key, values, shape, target.spec)
        store(target, key, values)


def _on_host(key: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(moved(part, CPU) if hasattr(part, "dtype") else part for part in key)


def _shape_of(selection: Selection, spec: Spec) -> Shape:
    """Asks NumPy, with elements that take no room."""
    return tuple(np.empty(spec.shape, np.dtype([]))[_on_host(selection.key)].shape)


def _last_of_repeats(key: tuple[Any, ...], values: Any, shape: Shape, spec: Spec) -> Any:
    """Where an element is named twice NumPy keeps the last value, and CuPy either one."""
    parts = list(_on_host(key))
    spans = [len(spec.shape) - sum(map(_span, parts)) if p is ... else _span(p) for p in parts]
    places = [at for at, part in enumerate(parts) if isinstance(part, int | np.ndarray)]
    arrays = np.broadcast_arrays(*(parts[at] for at in places))
    sizes = [spec.shape[sum(spans[:at])] for at in places]
    if not arrays[0].size:
        return key, values
    cells = np.ravel_multi_index(arrays, sizes, "wrap").reshape(-1)
    kept = len(cells) - 1 - np.unique(cells[::-1], return_index=True)[1]
    if len(kept) == len(cells):
        return key, values
    # The indices' axes stay in place if they are neighbours in the key, and else come first.
    before = parts[: places[0]] if places[-1] - places[0] < len(places) else []
    axis = sum(span + (part is None) for part, span in zip(before, spans, strict=False))
    for at, array in zip(places, arrays, strict=True):
        parts[at] = moved(array.reshape(-1)[kept], spec.ctx)
    flat = (*shape[:axis], len(cells), *shape[axis + arrays[0].ndim :])
    values = array_module(spec.ctx).broadcast_to(values, shape).reshape(flat)
    return tuple(parts), values.take(moved(kept, spec.ctx), axis)
