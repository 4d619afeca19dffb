"""Arrays, and the contents of files put together without the writers under test."""

import struct

import numpy as np

import nd
from tests.paths import ROOT

STORED = ROOT / "tests" / "stored"
FORMATS = ["params", "safetensors", "npz"]
V1, V2, V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
TABLE = np.array([[0, 0, 0], [1, 0, 2], [0, 0, 0], [0, 3, 0]], "float32")


def array(values, stype="default"):
    values = np.asarray(values)
    return nd.array(values, dtype=values.dtype).tostype(stype)


def described(loaded):
    items = loaded.items() if isinstance(loaded, dict) else enumerate(loaded)
    return [(key, a.stype, np.dtype(a.dtype), a.shape, a.asnumpy().tobytes()) for key, a in items]


def params_file(*records, names=()):
    ending = b"".join(struct.pack("<Q", len(name)) + name for name in names)
    start = struct.pack("<3Q", 0x112, 0, len(records))
    return start + b"".join(records) + struct.pack("<Q", len(names)) + ending


def shape(*sizes):
    return struct.pack(f"<i{len(sizes)}q", len(sizes), *sizes)


def sparse_record(flag, full, values, *indices):
    values, indices = np.array(values, "<f4"), [np.array(part, "<i8") for part in indices]
    header = struct.pack("<Ii", V2, flag) + shape(*values.shape) + shape(*full)
    header += struct.pack("<3i", 1, 0, 0)
    header += b"".join(struct.pack("<i", 6) + shape(len(part)) for part in indices)
    return header + b"".join(part.tobytes() for part in (values, *indices))


def call(op, name, *inputs, **attrs):
    """A node of symbol JSON. A number among the inputs stands for that node's first output."""
    return {"op": op, "name": name, "inputs": links(inputs)} | ({"attrs": attrs} if attrs else {})


def variable(name, **attrs):
    return call("null", name, **attrs)


def links(entries):
    return [entry if isinstance(entry, list) else [entry, 0, 0] for entry in entries]


def graph(*nodes, heads=None, version=10901):
    heads = links([len(nodes) - 1] if heads is None else heads)
    return {"nodes": list(nodes), "heads": heads, "attrs": {"mxnet_version": ["int", version]}}
