"""The .params format: reading MXNet's bytes, and writing the very same bytes."""

import struct
import tempfile
from pathlib import Path

import numpy as np

from . import _sym
from ._sym import dims, node, normal, pick, size

PEER = "legacy"

DTYPES = ["float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"]  # by flag
NAMES = ["权重", "größe", "вес", "θ_1", "with space", "a/b.c:d", "🙂"]


def dense(rng, dtype="float32", shape=None):
    shape = shape or dims(rng, size(rng, 1, 4), 1, 4)
    if dtype == "bool":
        value = rng.random(shape) < 0.5
    elif dtype.startswith("float"):
        value = rng.standard_normal(shape).astype(dtype)
    else:
        value = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    return {"stype": "default", "value": value}


def sparse(rng, stype, dtype="float32", rank=2, filled=True):
    value = rng.standard_normal(dims(rng, rank, 3, 6)).astype(dtype)
    keep = rng.random(value.shape if stype == "csr" else len(value)) < 0.4
    keep[0], keep[size(rng, 1, 2)] = False, True
    value[~(keep & filled)] = 0
    return {"stype": stype, "value": value}


def contents(rng):
    """Yields a label, the arrays, and their names (None for a list)."""

    def keys(count):
        return [f"{pick(rng, ['arg', 'aux'])}:p{i}" for i in rng.permutation(count)]

    yield "floats", [dense(rng, dtype) for dtype in DTYPES[:3]], None
    yield "integers", [dense(rng, dtype) for dtype in DTYPES[3:7]], keys(4)
    yield "bool", [dense(rng, "bool")], None
    odd = np.array([np.nan, np.inf, -np.inf, -0.0, 1e-42, 3e38], "float32")
    yield "odd-floats", [{"stype": "default", "value": rng.permutation(odd)}], None
    yield "high-rank", [dense(rng, shape=dims(rng, rank, 1, 3)) for rank in (5, 6)], None
    yield "many", [dense(rng) for _ in range(12)], keys(12)
    yield "names", [dense(rng) for _ in range(4)], [NAMES[i] for i in rng.permutation(7)[:4]]
    yield "nothing", [], None
    yield "zero-rows", [dense(rng, shape=[0, size(rng)]), dense(rng)], None
    yield "row_sparse", [sparse(rng, "row_sparse", dtype) for dtype in DTYPES[:3]], None
    yield "row_sparse-3d", [sparse(rng, "row_sparse", rank=3)], keys(1)
    yield "row_sparse-empty", [sparse(rng, "row_sparse", filled=False), dense(rng)], None
    yield "csr", [sparse(rng, "csr", dtype) for dtype in DTYPES[:2]], None
    yield "csr-empty", [sparse(rng, "csr", filled=False), dense(rng)], None
    yield "mixed", [sparse(rng, "csr"), dense(rng, "int32"), sparse(rng, "row_sparse")], keys(3)


def packed(arrays, names, version, device):
    """A file of dense arrays in layout 0, 1 or 2, saved from the given (type, id) of device."""
    data = struct.pack("<QQQ", 0x112, 0, len(arrays))
    for value in (array["value"] for array in arrays):
        data += [b"", struct.pack("<I", 0xF993FAC8), struct.pack("<Ii", 0xF993FAC9, 0)][version]
        data += struct.pack(f"<I{value.ndim}{'q' if version else 'I'}", value.ndim, *value.shape)
        data += struct.pack("<iii", *device, DTYPES.index(value.dtype.name)) + value.tobytes()
    data += struct.pack("<Q", len(names))
    for name in names:
        data += struct.pack("<Q", len(name.encode())) + name.encode()
    return np.frombuffer(data, "uint8")


def drawn(rng):
    for label, arrays, names in contents(rng):
        case = {"id": "save-" + label, "kind": "save", "arrays": arrays, "names": names}
        yield case
        yield {"id": "load-" + label, "kind": "load", "bytes": run(case, peer=True)["bytes"]}
    yield {"id": "save-bare-array", "kind": "save", "arrays": [dense(rng)], "bare": True}
    yield {
        "id": "save-transposed",
        "kind": "save",
        "transpose": True,
        "arrays": [dense(rng, shape=dims(rng, 3))],
    }
    for label, version, device, names in [
        ("v0-list", 0, (1, 0), []),
        ("v0-gpu", 0, (2, size(rng, 0, 3)), ["a", "b", "c"]),
        ("v1", 1, (1, 0), ["c", "b", "a"]),
        ("v2-gpu", 2, (2, size(rng, 0, 3)), []),
    ]:
        arrays = [dense(rng, pick(rng, DTYPES[:5])) for _ in range(3)]
        good = packed(arrays, names, version, device)
        yield {"id": "load-" + label, "kind": "load", "bytes": good}
    for label, bad in [("cut-short", good[: -size(rng, 9, 12)]), ("magic", np.roll(good, 1))]:
        yield {"id": "refuse-" + label, "kind": "refuse", "bytes": good, "bad": bad}
    for i in range(2):
        n, k = dims(rng, 2)
        graph = [node("fc", "FullyConnected", "data", num_hidden=n), node("bn", "BatchNorm", "fc")]
        args = {"fc_weight": normal(rng, [n, k])}
        args.update({name: normal(rng, [n]) for name in ("fc_bias", "bn_gamma", "bn_beta")})
        aux = {name: normal(rng, [n]) for name in ("bn_moving_mean", "bn_moving_var")}
        yield {
            "id": f"checkpoint-{i}",
            "kind": "checkpoint",
            "graph": graph[: i + 1],
            "args": args if i else dict(list(args.items())[:2]),
            "aux": aux if i else {},
            "epoch": size(rng, 0, 999),
        }


def cases(rng):
    for case in drawn(rng):
        yield dict(case, rtol=0, atol=0)


def describe(array):
    found = {"stype": array.stype, "shape": list(array.shape), "value": array.asnumpy()}
    parts = {"default": [], "row_sparse": ["data", "indices"], "csr": ["data", "indices", "indptr"]}
    return dict(found, **{part: getattr(array, part).asnumpy() for part in parts[array.stype]})


def load(mx, data, folder):
    path = folder / "in.params"
    path.write_bytes(data.tobytes())
    loaded = mx.nd.load(str(path))
    if isinstance(loaded, dict):
        return {"names": list(loaded), "arrays": [describe(a) for a in loaded.values()]}
    return {"names": None, "arrays": [describe(array) for array in loaded]}


def save(mx, case, folder):
    arrays = [_sym.to_nd(mx, array["value"], array["stype"]) for array in case["arrays"]]
    if case.get("transpose"):
        arrays = [array.T for array in arrays]
    data = dict(zip(case["names"], arrays)) if case.get("names") else arrays
    mx.nd.waitall()  # MXNet would write a sparse array's stored shape before it is computed
    mx.nd.save(str(folder / "out.params"), arrays[0] if case.get("bare") else data)
    return {"bytes": np.fromfile(folder / "out.params", "uint8")}


def checkpoint(mx, case, folder):
    prefix, epoch = str(folder / "net"), case["epoch"]
    mx.model.save_checkpoint(
        prefix,
        epoch,
        _sym.symbol_of(mx, case),
        _sym.to_nds(mx, case["args"]),
        _sym.to_nds(mx, case["aux"]),
    )
    symbol, args, aux = mx.model.load_checkpoint(prefix, epoch)
    return {
        "files": sorted(path.name for path in folder.iterdir()),
        "bytes": np.fromfile(f"{prefix}-{epoch:04d}.params", "uint8"),
        "symbol": _sym.interface(symbol),
        "args": _sym.read_all(args),
        "aux": _sym.read_all(aux),
    }


def run(case, peer):
    mx = _sym.library(peer)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if case["kind"] == "save":
            return save(mx, case, folder)
        if case["kind"] == "checkpoint":
            return checkpoint(mx, case, folder)
        result = load(mx, case["bytes"], folder)
        if case["kind"] == "refuse":
            result["refused"] = _sym.refuses(lambda: load(mx, case["bad"], folder))
        return result
