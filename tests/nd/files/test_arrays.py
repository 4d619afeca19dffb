"""Saving, loading and converting files of arrays."""

import itertools
import struct
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse

import nd
import opreg
from nd.files import convert, kind_of
from nd.files import safetensors as own_safetensors
from tests.nd.files.making import (
    FORMATS,
    STORED,
    TABLE,
    V1,
    V2,
    V3,
    array,
    described,
    params_file,
    shape,
    sparse_record,
)


def test_the_bytes_are_mxnets(tmp_path):
    data = {"w": array(np.float16([[1, 2]])), "größe": array(TABLE, "row_sparse")}
    nd.save(tmp_path / "a", {**data, "m": array(TABLE, "csr")})
    assert (tmp_path / "a").read_bytes() == params_file(
        struct.pack("<Ii", V2, 0) + shape(1, 2) + struct.pack("<3i2e", 1, 0, 2, 1, 2),
        sparse_record(1, (4, 3), TABLE[[1, 3]], [1, 3]),
        sparse_record(2, (4, 3), [1, 2, 3], [0, 0, 2, 2, 3], [0, 2, 1]),
        names=[b"w", "größe".encode(), b"m"],
    )


@pytest.mark.parametrize(
    "start",
    [
        struct.pack("<3I", 2, 1, 2),
        struct.pack("<I", V1) + shape(1, 2),
        struct.pack("<Ii", V2, 0) + shape(1, 2),
        struct.pack("<Ii", V3, 0) + shape(1, 2),
    ],
    ids=["V0", "V1", "V2", "V3"],
)
def test_every_version_saved_on_a_gpu_loads_on_the_cpu(load_bytes, start):
    (loaded,) = load_bytes(params_file(start + struct.pack("<5i", 2, 3, 4, 16777217, -5)))
    assert loaded.context == opreg.cpu()
    assert loaded.dtype == np.int32
    assert loaded.asnumpy().tolist() == [[16777217, -5]]


def test_one_scalar_makes_every_dense_array_v3(tmp_path):
    nd.save(tmp_path / "a", [array(np.zeros((2, 0, 3), "f4")), array(np.float32(2.5))])
    assert (tmp_path / "a").read_bytes() == params_file(
        struct.pack("<Ii", V3, 0) + shape(2, 0, 3) + struct.pack("<3i", 1, 0, 0),
        struct.pack("<Ii", V3, 0) + shape() + struct.pack("<3if", 1, 0, 0, 2.5),
    )
    assert [a.shape for a in nd.load(tmp_path / "a")] == [(2, 0, 3), ()]


def test_an_array_without_a_shape_loads_as_none_and_survives_conversion(load_bytes, tmp_path):
    data = params_file(struct.pack("<Iii", V2, 0, 0), names=[b"unset"])
    assert load_bytes(data) == {"unset": None}
    convert(tmp_path / "in.bin", tmp_path / "b.npz")
    convert(tmp_path / "b.npz", tmp_path / "c.params")
    assert (tmp_path / "c.params").read_bytes() == data


def test_sparse_parts_out_of_order_are_sorted_and_summed(load_bytes):
    rows, matrix = load_bytes(
        params_file(
            sparse_record(1, (3,), [1, 2, 5], [2, 0, 0]),
            sparse_record(2, (2, 3), [1, 2, 5], [0, 3, 3], [2, 0, 0]),
        )
    )
    assert rows.asnumpy().tolist() == [7, 0, 1]
    assert matrix.asnumpy().tolist() == [[7, 0, 1], [0, 0, 0]]


def test_a_matrix_that_was_never_filled_costs_nothing_per_row(load_bytes, tmp_path):
    data = params_file(sparse_record(2, (2**50, 3), [], [], []))
    nd.save(tmp_path / "again", load_bytes(data))
    assert (tmp_path / "again").read_bytes() == data


def everything():
    types = ["float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"]
    return {
        **{name: array(TABLE.astype(name)) for name in types},
        "odd": array(np.float32([np.nan, -0.0, np.inf, 1e-42])),
        "a/b.c:权重 🙂": nd.from_dlpack(TABLE.copy().T),
        "": array(np.float64(3)),
        "empty": array(np.zeros((2, 0, 3), "int8")),
        "rows": array(TABLE.astype("float16"), "row_sparse"),
        "no rows": array(0 * TABLE, "row_sparse"),
        "matrix": array(TABLE, "csr"),
        "no cells": array(0 * TABLE, "csr"),
    }


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("route", [FORMATS[1:], FORMATS[:0:-1]], ids="-".join)
def test_conversion_loses_nothing(tmp_path, route, named):
    data = everything() if named else list(everything().values())
    paths = [tmp_path / "first.params", *(tmp_path / f"then.{end}" for end in (*route, "params"))]
    nd.save(paths[0], data)
    for source, target in itertools.pairwise(paths):
        convert(source, target)
        assert described(nd.load(target)) == described(data)
    assert paths[-1].read_bytes() == paths[0].read_bytes()


@pytest.mark.parametrize("format", FORMATS)
def test_the_content_tells_the_kind(tmp_path, format):
    nd.save(tmp_path / "wrong.json", array(TABLE), format=format)
    assert kind_of(tmp_path / "wrong.json") == format
    assert described(nd.load(tmp_path / "wrong.json")) == described([array(TABLE)])
    nd.save(tmp_path / "nothing", [], format=format)
    assert nd.load(tmp_path / "nothing") == []


@pytest.mark.parametrize(
    ("format", "read"), [("npz", np.load), ("safetensors", safetensors.numpy.load_file)]
)
def test_the_formats_own_libraries_read_our_files(tmp_path, format, read):
    nd.save(tmp_path / "a", everything(), format=format)
    found = dict(read(tmp_path / "a"))
    np.testing.assert_array_equal(found["a/b.c:权重 🙂"], TABLE.T, strict=True)
    np.testing.assert_array_equal(found[""], np.float64(3), strict=True)
    parts = tuple(found[f"matrix.{part}"] for part in ("data", "indices", "indptr"))
    np.testing.assert_array_equal(scipy.sparse.csr_matrix(parts).toarray(), TABLE, strict=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpys_files_load(tmp_path, save):
    data = {"f": np.asfortranarray(TABLE), "big": TABLE.astype(">i4"), "one": np.float64(2)}
    save(tmp_path / "a.npz", **data)
    for name, loaded in nd.load(tmp_path / "a.npz").items():
        np.testing.assert_array_equal(loaded.asnumpy(), data.pop(name))
    assert not data


def test_safetensors_of_any_layout(tmp_path):
    data = {
        "flags": np.array([True, False, True]),
        "transposed": TABLE.T,
        "reversed": np.arange(6).astype(ml_dtypes.bfloat16)[::-2],
        "swapped": np.arange(3, dtype=">i4"),
        "broadcast": np.broadcast_to(np.uint64(3), (4,)),
        "scalar": np.float64(2.5),
        "empty": np.zeros((2, 0)),
    }
    own_safetensors.write(tmp_path / "a", data, {"note": "größe"})
    theirs = safetensors.numpy.load_file(tmp_path / "a")
    with own_safetensors.opened(tmp_path / "a") as file:
        assert file.metadata == {"note": "größe"}
        assert list(file.layout) == list(data)
        assert file.layout["reversed"] == ((3,), ml_dtypes.bfloat16)
        for name, values in data.items():
            assert file.read(name).tolist() == theirs[name].tolist() == values.tolist()
        with pytest.raises(KeyError, match="did you mean 'flags'"):
            file.read("flag")


def test_metadata_is_carried_or_refused(tmp_path):
    source = tmp_path / "a.safetensors"
    safetensors.numpy.save_file({"w": TABLE}, source, {"format": "pt", "licence": "MIT"})
    convert(source, tmp_path / "b.npz")
    convert(tmp_path / "b.npz", tmp_path / "c.safetensors")
    with safetensors.safe_open(tmp_path / "c.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt", "licence": "MIT"}
    with pytest.raises(opreg.OpregError, match=r"cannot hold the metadata \['licence'\]"):
        convert(source, tmp_path / "d.params")
    convert(source, tmp_path / "d.params", drop_metadata=True)
    assert described(nd.load(tmp_path / "d.params")) == described({"w": array(TABLE)})


@pytest.mark.parametrize(
    ("format", "name", "dtype", "message"),
    [
        ("params", "short", "int16", "'short': .params cannot hold int16"),
        ("params", "\ud800", "int8", "not valid Unicode"),
        ("npz", "brain", ml_dtypes.bfloat16, "'brain': npz cannot hold bfloat16"),
        ("npz", "a\0b", "int8", "cannot hold the name"),
        ("npz", "rows.data", "int8", "names both an array and a part"),
        ("safetensors", "__metadata__", "int8", "cannot hold an array named"),
        ("safetensors", 3, "int8", "the name 3 is not a string"),
        ("hdf5", "w", "int8", "format: expected one of"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(tmp_path, format, name, dtype, message):
    (tmp_path / "a").write_bytes(b"old")
    data = {"rows": array(TABLE, "row_sparse"), name: array(TABLE.astype(dtype))}
    with pytest.raises(opreg.OpregError, match=message):
        nd.save(tmp_path / "a", data, format=format)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("data", [TABLE, [TABLE], {"w": None}, "text"])
def test_only_ndarrays_are_saved(tmp_path, data):
    with pytest.raises(TypeError, match="NDArray"):
        nd.save(tmp_path / "a", data)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("stype", ["default", "row_sparse", "csr"])
def test_values_are_never_in_memory_twice(tmp_path, format, stype):
    data = array(np.ones((4000, 1000), "f4" if stype == "csr" else "f8"), stype)
    tracemalloc.start()
    try:
        nd.save(tmp_path / "a", data, format=format)
        saving = tracemalloc.get_traced_memory()[1]
        nd.load(tmp_path / "a")
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    size = (tmp_path / "a").stat().st_size
    assert saving < 0.2 * size
    assert size * 0.99 < loading < 1.2 * size


@pytest.mark.parametrize("format", FORMATS)
def test_stored_files_keep_opening(format):
    assert described(nd.load(STORED / f"arrays.{format}")) == described(
        {
            "arg:weight": array(np.arange(6, dtype="f4").reshape(2, 3) / 4),
            "aux:count": array(np.int64([16777217, -1])),
            "rows": array(TABLE, "row_sparse"),
            "matrix": array(TABLE, "csr"),
        }
    )


def test_stored_scalars_keep_opening():
    values = [np.float64(2.5), np.zeros((2, 0, 3), "f2"), [True, False]]
    assert described(nd.load(STORED / "scalar.params")) == described(list(map(array, values)))


@pytest.mark.parametrize(
    ("name", "kind"), [("a.safetensors", "safetensors"), ("a.NPZ", "npz"), ("a.bin", "params")]
)
def test_the_suffix_names_the_format(tmp_path, name, kind):
    nd.save(tmp_path / name, {"w": array(TABLE)})
    assert nd.files.kind_of(tmp_path / name) == kind


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_float8_loads_as_float32(tmp_path, dtype):
    values = np.array([[0.5, -384], [2**-9, 0]], "float32")
    safetensors.numpy.save_file({"small": values.astype(dtype), "w": TABLE}, tmp_path / "a")
    loaded = nd.load(tmp_path / "a")
    np.testing.assert_array_equal(loaded["small"].asnumpy(), values, strict=True)
    np.testing.assert_array_equal(loaded["w"].asnumpy(), TABLE, strict=True)
