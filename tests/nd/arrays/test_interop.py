"""Sharing memory with NumPy and PyTorch, and pickling."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import nd
import opreg

DTYPES = ["float32", "float64", "float16", "bfloat16", "int64", "uint8", "bool"]


def test_asarray_shares_and_array_copies():
    array = nd.zeros((2, 2))
    np.array(array)[0] = 5
    np.asarray(array)[1] = 7
    assert_array_equal(np.asarray(array, "int8"), np.int8([[0, 0], [7, 7]]), strict=True)
    assert_array_equal(np.asarray(array.tostype("csr")), array.asnumpy())
    with pytest.raises(ValueError, match="only have a copy"):
        np.asarray(array.tostype("csr"), copy=False)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dlpack_shares_with_pytorch_both_ways(dtype):
    array = nd.zeros(3, dtype=dtype)
    for at, exported in enumerate([array, nd.to_dlpack_for_write(array)]):
        tensor = torch.from_dlpack(exported)
        assert tensor.dtype == getattr(torch, dtype)
        tensor[at] = 1
    back = nd.from_dlpack(tensor)
    back[2] = 1
    assert back.dtype is array.dtype
    assert array.asnumpy().tolist() == tensor.tolist() == [1, 1, 1]


def test_dlpack_with_numpy_and_its_lifetime():
    view = np.from_dlpack(nd.arange(4))
    back = nd.from_dlpack(view[::2])
    back += 10
    assert_array_equal(view, [10, 1, 12, 3])


def test_a_capsule_is_used_once():
    capsule = torch.utils.dlpack.to_dlpack(torch.ones(2, dtype=torch.bfloat16))
    assert nd.from_dlpack(capsule).asnumpy().tolist() == [1, 1]
    with pytest.raises(ValueError, match="used already"):
        nd.from_dlpack(capsule)


def test_a_transposed_tensor_is_updated_in_place():
    tensor = torch.zeros(2, 3)
    weight = nd.from_dlpack(tensor.T)
    nd.sgd_update(weight, nd.arange(6).reshape(3, 2), lr=-1, out=weight)
    assert tensor.tolist() == [[0, 2, 4], [1, 3, 5]]


def test_a_round_trip_is_known_to_overlap():
    array = nd.arange(40)
    nd.negative(array[:-1], out=nd.from_dlpack(torch.from_dlpack(array)[1:]))
    assert_array_equal(array.asnumpy()[1:], -np.arange(39))


def test_from_numpy():
    source = np.zeros(2)
    nd.from_numpy(source)[0] = 1
    nd.from_numpy(source, zero_copy=False)[1] = 1
    assert source.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: nd.from_dlpack([1]), "does not support DLPack"),
        (lambda: nd.from_dlpack(torch.ones(1, requires_grad=True)), "detach"),
        (lambda: nd.from_dlpack(torch.ones(1, dtype=torch.complex64)), "not a supported dtype"),
        (lambda: np.from_dlpack(nd.zeros((1, 1), stype="csr")), "dense arrays"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(opreg.OpregError, match=message):
        misuse()


@pytest.mark.parametrize("stype", ["default", "row_sparse", "csr"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_pickle_and_copies(stype, dtype):
    array = nd.array([[0, 2], [0, 0]], dtype=dtype).tostype(stype)
    for twin in (pickle.loads(pickle.dumps(array)), copy.deepcopy(array), copy.copy(array)):
        assert type(twin) is type(array)
        assert_array_equal(twin.asnumpy(), array.asnumpy(), strict=True)
        twin[:] = 0
    assert array.asnumpy().any()


def test_a_pickle_from_a_later_version_is_refused():
    rebuild, (version, *rest) = nd.ones(1).__reduce__()
    with pytest.raises(ValueError, match="cannot read version"):
        rebuild(version + 1, *rest)
