"""Damaged and foreign files, and saves that fail half-way."""

import io
import json
import pickle
import signal
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import nd
import opreg
from nd.files import safetensors
from tests.nd.files.making import (
    FORMATS,
    STORED,
    TABLE,
    V2,
    array,
    described,
    params_file,
    shape,
    sparse_record,
)

DENSE, ON_CPU = struct.pack("<Ii", V2, 0), struct.pack("<2i", 1, 0)
ONE = DENSE + shape(1) + ON_CPU + struct.pack("<if", 0, 1)


def zipped(name, content):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), content)
    return data.getvalue()


def npy(descr, sizes):
    header = {"descr": descr, "fortran_order": False, "shape": sizes}
    np.lib.format.write_array_header_1_0(data := io.BytesIO(), header)
    return data.getvalue()


def tensors(values=b"", **entry):
    header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]} | entry})
    return struct.pack("<Q", len(header)) + header.encode() + values


BAD = {
    "the file is empty": b"",
    "it starts with b'weights'": b"weights",
    r"pickle, as MXNet's \.states": pickle.dumps({0: None}),
    "HTML": b"\n<!DOCTYPE html>",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1",
    "sym.load reads a symbol": b'{"nodes": []}',
    f"the {2**60} arrays that the header claims": struct.pack("<3Q", 0x112, 0, 2**60),
    f"array 1 of 2: .* {2**52} bytes are needed for its data, but 8 are left": params_file(
        ONE, DENSE + shape(2**25, 2**25) + ON_CPU + bytes(4)
    ),
    "too large to index": params_file(DENSE + shape(2**62, 0, 2**62) + ON_CPU + bytes(4)),
    "none negative": params_file(DENSE + shape(-2, -2) + ON_CPU + bytes(20)),
    "rank 2000000000 at byte 32": params_file(DENSE + struct.pack("<i", 2 * 10**9)),
    "unknown storage type 7": params_file(struct.pack("<Ii", V2, 7)),
    "unsupported dtype number 99": params_file(DENSE + shape(1) + ON_CPU + struct.pack("<i", 99)),
    "1 names for 2 arrays": params_file(ONE, ONE, names=[b"a"]),
    "several arrays are named 'a'": params_file(ONE, ONE, names=[b"a", b"a"]),
    "is not UTF-8": params_file(ONE, names=[b"\xff"]),
    r"array 0: row 3 is outside \[0, 3\)": params_file(sparse_record(1, (3,), [1], [3])),
    "do not make a row_sparse array": params_file(sparse_record(1, (3, 2), [1], [0])),
    "column -1 is outside": params_file(sparse_record(2, (1, 2), [1], [0, 1], [-1])),
    "indptr must rise": params_file(sparse_record(2, (2, 2), [1], [1, 0, 1], [0])),
    "'w.npy': it holds pickled objects": zipped("w.npy", npy("|O", (1,))),
    f"'w.npy': {2**50} bytes are needed": zipped("w.npy", npy("|u1", (2**50,))),
    "'w.npy': .*complex64.* is not a supported dtype": zipped("w.npy", npy("<c8", (0,))),
    "this is a pickle": zipped("model/data.pkl", b""),
    "not an npz file": zipped("readme.txt", b"hello"),
    "not safetensors .*invalid shape": tensors(shape=[2**50]),
    "'w': dtype 'C64' is not supported": tensors(bytes(8), dtype="C64", data_offsets=[0, 8]),
    "not safetensors .*invalid JSON": tensors(shape=[1.5]),
    "not safetensors .*invalid offset": tensors(b"\0\0", data_offsets=[1, 2]),
    "not safetensors .*not fully covered": tensors(b"\0\0"),
    "'w': a shape has up to 32 sizes": tensors(b"\0", shape=[1] * 33),
    "a second .params file follows": params_file(ONE) + b"\n" + params_file(ONE),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_gets_an_error_with_its_name_and_the_place(load_bytes, message):
    with pytest.raises(opreg.OpregError, match=rf"in\.bin: .*{message}"):
        load_bytes(BAD[message])


def test_truncation_tells_the_entry_and_the_bytes(load_bytes, tmp_path):
    nd.save(tmp_path / "a", [array(TABLE), array(TABLE)])
    message = (
        "array 1 of 2: truncated at byte 152: 48 bytes are needed for its data, but 31 are left"
    )
    with pytest.raises(opreg.OpregError, match=message):
        load_bytes((tmp_path / "a").read_bytes()[:-25])


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_cut_anywhere_is_refused(load_bytes, format):
    data = (STORED / f"arrays.{format}").read_bytes()
    for length in range(9, len(data), 7):
        with pytest.raises(opreg.OpregError, match="truncated"):
            load_bytes(data[:length])


def test_bytes_after_the_end_are_ignored_as_in_mxnet_but_not_silently(load_bytes):
    with pytest.warns(opreg.OpregWarning, match="3 bytes after the end"):
        assert load_bytes(params_file(ONE) + b"abc")[0].asnumpy().tolist() == [1]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"version": 2}, "needs a newer opreg"),
        ({"arrays": []}, "does not list 'w'"),
        ({"arrays": [{"name": "w", "stype": "csr", "shape": [1, 1]}]}, "lacks a part"),
        ({"arrays": [{"name": "w", "stype": "default", "shape": [5]}]}, "do not make"),
        ({"arrays": [7]}, "does not describe an array"),
    ],
)
def test_metadata_that_does_not_fit_the_arrays(tmp_path, plan, message):
    text = json.dumps({"version": 1, "named": True} | plan)
    safetensors.write(tmp_path / "a", {"w": TABLE}, {"opreg.arrays": text})
    with pytest.raises(opreg.OpregError, match=message):
        nd.load(tmp_path / "a")


def test_paths_that_cannot_be_used(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent: No such file"):
        nd.load(tmp_path / "absent")
    with pytest.raises(opreg.OpregError, match="Is a directory"):
        nd.load(tmp_path)
    with pytest.raises(opreg.OpregError, match="absent/a: No such file"):
        nd.save(tmp_path / "absent" / "a", [])


# A limit on file size stops a write half-way, for real. With SIGXFSZ ignored the write fails, as on
# a full disk; otherwise the kernel kills the process.
CUT_SHORT = """
import resource, signal, sys
import nd, opreg
data, folder, handler, *formats = nd.ones((1000, 100)), *sys.argv[1:]
signal.signal(signal.SIGXFSZ, getattr(signal, handler))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for format in formats:
    try:
        nd.save(f"{folder}/{format}", data, format=format)
    except opreg.OpregError as error:
        print(error)
"""


def save_cut_short(folder, handler, formats):
    for format in formats:
        nd.save(folder / format, array(TABLE), format=format)
    command = [sys.executable, "-B", "-c", CUT_SHORT, folder, handler, *formats]
    result = subprocess.run(command, capture_output=True, text=True, cwd=STORED.parent.parent)
    for format in formats:
        assert described(nd.load(folder / format)) == described([array(TABLE)])
    return result


def test_a_killed_save_leaves_the_old_file_whole(tmp_path):
    assert save_cut_short(tmp_path, "SIG_DFL", ["params"]).returncode == -signal.SIGXFSZ
    assert [path.stat().st_size for path in tmp_path.glob(".params.*.tmp")] == [100_000]


def test_a_full_disk_leaves_the_old_file_whole_and_nothing_else(tmp_path):
    lines = save_cut_short(tmp_path, "SIG_IGN", FORMATS).stdout.splitlines()
    assert lines == [f"{tmp_path}/{format}: File too large" for format in FORMATS]
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(FORMATS)
