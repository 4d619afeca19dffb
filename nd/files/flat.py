"""Fits lists and sparse arrays into the formats that know only plain arrays by name.

A sparse array becomes its parts, `NAME.data` and so on. One versioned entry of the metadata tells
how to put the original together, and is left out where there is nothing to tell.
"""

import json
from typing import Any

from nd.files.binary import at
from nd.files.contents import PARTS, Contents, Stored
from nd.files.tables import Table, check_texts
from opreg.core.errors import OpregValueError
from opreg.core.text import parse_json

_KEY, _VERSION = "opreg.arrays", 1


def _keys(name: str, stype: str) -> list[str]:
    return [name] if stype == "default" else [f"{name}.{part}" for part in PARTS[stype]]


def flatten(contents: Contents) -> tuple[dict[str, Any], dict[str, str]]:
    """The NumPy arrays and the metadata to write."""
    arrays, entries = {}, list[dict[str, Any]]()
    names = contents.names or [f"arr_{position}" for position in range(len(contents.arrays))]
    for name, array in zip(names, contents.arrays, strict=True):
        if array is None:
            entries.append({"name": name, "stype": None, "shape": None})
            continue
        entries.append({"name": name, "stype": array.spec.stype, "shape": array.spec.shape})
        for key, part in zip(_keys(name, array.spec.stype), array.parts, strict=True):
            if key in arrays:
                raise OpregValueError(f"{key!r} names both an array and a part of a sparse one")
            arrays[key] = part.read()
    if contents.names is not None and all(entry["stype"] == "default" for entry in entries):
        return arrays, contents.metadata
    plan = {"version": _VERSION, "named": contents.names is not None, "arrays": entries}
    return arrays, {**contents.metadata, _KEY: json.dumps(plan)}


def unflatten(table: Table) -> Contents:
    metadata = dict(table.metadata)
    if _KEY in metadata:
        with at(f"metadata {_KEY!r}"):
            named, entries = _parse_plan(metadata.pop(_KEY))
    else:
        named = True
        entries = [(name, "default", block.shape) for name, block in table.blocks.items()]
    unused, arrays = dict(table.blocks), dict[str, Stored | None]()
    for name, stype, shape in entries:
        with at(f"array {name!r:.80}"):
            keys = _keys(name, stype) if stype else []
            if name in arrays or not all(key in unused for key in keys):
                raise OpregValueError("the metadata lists it twice, or the file lacks a part of it")
            parts = [unused.pop(key) for key in keys]
            arrays[name] = Stored.checked(stype, shape, parts) if stype else None
    if unused:
        raise OpregValueError(f"metadata {_KEY!r} does not list {next(iter(unused))!r:.80}")
    check_texts(arrays, metadata)
    return Contents(list(arrays.values()), list(arrays) if named else None, metadata)


def _parse_plan(text: str) -> tuple[bool, list[tuple[str, Any, Any]]]:
    match parse_json(text):
        case {"version": version} if version != _VERSION:
            raise OpregValueError(f"version {version!r:.20} needs a newer opreg")
        case {"version": _, "named": bool(named), "arrays": [*entries]}:
            return named, [_parse_entry(entry) for entry in entries]
    raise OpregValueError("it must have a version, `named` and `arrays`")


def _parse_entry(entry: Any) -> tuple[str, Any, Any]:
    match entry:
        case {"name": str(name), "stype": None}:
            return name, None, None
        case {"name": str(name), "stype": str(stype), "shape": [*shape]} if stype in PARTS:
            if all(type(size) is int for size in shape):
                return name, stype, tuple(shape)
    raise OpregValueError(f"{entry!r:.80} does not describe an array")
