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

VERSION = 2
"""Version 1 is still read. It has no names, and its options are only numbers."""
_LAYOUT = "layout"


class Saved(NamedTuple):
    kind: str
    states: dict[Any, Any]
    counts: dict[Any, int]
    options: dict[str, Any]
    """The optimizer's attributes to restore."""
    names: dict[Any, str]
    """The name that each index had."""
    weights: int | None = None
    """A checksum of the weights that were saved beside the states, if any were."""
    version: int = VERSION


def mapped(state: Any, function: Callable[[NDArray], Any]) -> Any:
    """A state with a function applied to each of its arrays."""
    if isinstance(state, NDArray):
        return function(state)
    if isinstance(state, dict):
        return {key: mapped(part, function) for key, part in state.items()}
    if isinstance(state, tuple | list):
        parts = [mapped(part, function) for part in state]
        return parts if isinstance(state, list) else tuple(parts)
    return state


def is_data(value: object) -> bool:
    """Whether encode can write it."""
    if isinstance(value, dict):
        return all(map(is_data, value.items()))
    if isinstance(value, tuple | list):
        return all(map(is_data, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, NDArray | bool | int | float | str | None)


def encode(saved: Saved) -> bytes:
    buffers: dict[str, Any] = {}

    def put(dense: Any) -> list[Any]:
        name, array = str(len(buffers)), np.ascontiguousarray(moved(dense, CPU))
        buffers[name] = array.reshape(-1).view(np.uint8)
        return [name, array.dtype.name, dense.shape]

    def describe(value: Any) -> Any:
        """A tuple becomes a JSON array, and all else that JSON lacks an object."""
        match value:
            case tuple():
                return list(map(describe, value))
            case list():
                return {"list": list(map(describe, value))}
            case dict():
                return {"items": list(map(describe, value.items()))}
            case np.generic():
                return value.item()
            case np.ndarray():
                return {"numpy": put(value)}
            case NDArray() if isinstance(storage := storage_of(value), RowSparse):
                parts = {"values": put(storage.values.array), "rows": put(storage.rows.array)}
                return {**parts, "shape": value.shape}
            case NDArray():
                return {"values": put(storage_of(value).to_dense())}
        return value

    for index, state in saved.states.items():
        if not is_data((index, state)):
            raise OpregTypeError(
                f"index {index!r}: a state may hold arrays, numbers, tuples, lists and dicts only"
            )
    layout = {
        "version": VERSION,
        "kind": saved.kind,
        "states": describe(tuple(saved.states.items())),
        "counts": describe(tuple(saved.counts.items())),
        "names": describe(tuple(saved.names.items())),
        "weights": saved.weights,
        "options": {name: describe(value) for name, value in saved.options.items()},
    }
    text = json.dumps(layout)
    file = io.BytesIO()
    safetensors.dump(file, {**buffers, _LAYOUT: np.frombuffer(text.encode(), np.uint8)}, {})
    return file.getvalue()


def decode(data: bytes) -> Saved:
    def take(name: str, dtype: str, shape: list[int]) -> Any:
        return table.read(name).view(as_dtype(dtype)).reshape(shape)

    def rebuild(entry: Any) -> Any:
        match entry:
            case list():
                return tuple(map(rebuild, entry))
            case {"list": parts}:
                return list(map(rebuild, parts))
            case {"items": pairs}:
                return dict(map(rebuild, pairs))
            case {"numpy": values}:
                return take(*values).copy()
            case {"values": values, "rows": rows, "shape": shape}:
                return wrap(RowSparse.from_parts(take(*values), take(*rows), tuple(shape)))
            case dict():
                return wrap(Dense.copy_of(take(*entry["values"])))
        return entry

    try:
        table = safetensors.table_in(io.BytesIO(data))
        layout = parse_json(table.read(_LAYOUT).tobytes())
        if (version := layout["version"]) not in (1, VERSION):
            raise OpregValueError(f"their version is {version}, and this opreg reads 1 and 2")
        return Saved(
            layout["kind"],
            states=dict(rebuild(layout["states"])),
            counts={index: int(count) for index, count in rebuild(layout["counts"])},
            options={name: rebuild(value) for name, value in dict(layout["options"]).items()},
            names={index: str(name) for index, name in rebuild(layout.get("names", []))},
            weights=layout.get("weights"),
            version=version,
        )
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise OpregValueError(
            f"these are not states from get_states ({error}); MXNet's pickled ones are never read"
        ) from None
