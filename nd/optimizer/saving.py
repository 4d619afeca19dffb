"""An Updater's states as bytes: safetensors, with one entry of JSON that says what goes where."""

import io
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nd.files import safetensors
from nd.ndarray import NDArray, storage_of, wrap
from opreg.core.dtypes import as_dtype
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.text import parse_json
from opreg.device.context import CPU, moved
from opreg.storage import Dense, RowSparse

VERSION = 1
_LAYOUT = "layout"


class Saved(NamedTuple):
    kind: str
    states: dict[Any, Any]
    counts: dict[Any, int]
    options: dict[str, Any]


def mapped(state: Any, function: Callable[[Any], Any], leaf: type = NDArray) -> Any:
    """A state with a function applied to each of its arrays. Lists become tuples."""
    if isinstance(state, leaf):
        return function(state)
    if isinstance(state, tuple | list):
        return tuple(mapped(part, function, leaf) for part in state)
    if not isinstance(state, bool | int | float | str | None):
        raise OpregTypeError(
            f"a state may hold arrays, tuples and numbers, not {type(state).__name__}"
        )
    return state


def encode(saved: Saved) -> bytes:
    buffers: dict[str, Any] = {}

    def put(dense: Any) -> list[Any]:
        name, array = str(len(buffers)), np.ascontiguousarray(moved(dense, CPU))
        buffers[name] = array.reshape(-1).view(np.uint8)
        return [name, array.dtype.name, dense.shape]

    def describe(array: NDArray) -> dict[str, Any]:
        storage = storage_of(array)
        if isinstance(storage, RowSparse):
            parts = {"values": put(storage.values.array), "rows": put(storage.rows.array)}
            return {**parts, "shape": array.shape}
        return {"values": put(storage.to_dense())}

    layout = {
        "version": VERSION,
        "kind": saved.kind,
        "states": [[index, mapped(state, describe)] for index, state in saved.states.items()],
        "counts": list(saved.counts.items()),
        "options": saved.options,
    }
    text = json.dumps(layout, default=int)  # An index may be one of NumPy's integers.
    file = io.BytesIO()
    safetensors.dump(file, {**buffers, _LAYOUT: np.frombuffer(text.encode(), np.uint8)}, {})
    return file.getvalue()


def decode(data: bytes) -> Saved:
    def take(name: str, dtype: str, shape: list[int]) -> Any:
        return table.read(name).view(as_dtype(dtype)).reshape(shape)

    def rebuild(entry: dict[str, Any]) -> NDArray:
        values = take(*entry["values"])
        if "rows" in entry:
            return wrap(RowSparse.from_parts(values, take(*entry["rows"]), tuple(entry["shape"])))
        return wrap(Dense.copy_of(values))

    try:
        table = safetensors.table_in(io.BytesIO(data))
        layout = parse_json(table.read(_LAYOUT).tobytes())
        if layout["version"] != VERSION:
            raise OpregValueError(f"their version is {layout['version']}, not {VERSION}")
        states = {index: mapped(state, rebuild, dict) for index, state in layout["states"]}
        counts = {index: int(count) for index, count in layout["counts"]}
        return Saved(layout["kind"], states, counts, dict(layout["options"]))
    except (KeyError, TypeError, ValueError) as error:
        raise OpregValueError(
            f"these are not states from get_states ({error}); MXNet's pickled ones are never read"
        ) from None
