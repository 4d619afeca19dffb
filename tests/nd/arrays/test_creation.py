"""Making arrays, and getting values out of them."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import nd
import opreg
from nd.arrays.conversion import assign_exactly

BIG = 2**24 + 1


def test_float32_is_the_default_for_all_but_ndarrays():
    assert nd.array(np.arange(3, dtype="float64")).dtype is np.float32
    assert nd.array([1, 2]).dtype is np.float32
    assert nd.array(nd.array([1, 2], dtype="int8")).dtype is np.int8


def test_values_are_copied_in_and_out():
    source = np.ones(3, "float32")
    array = nd.array(source)
    source[:] = array.asnumpy()[:] = 0
    assert_array_equal(array.asnumpy(), [1, 1, 1])


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (2, 3)])
@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float64", "int64", "bool"])
def test_fillers(shape, dtype):
    for array, value in [(nd.zeros(shape, dtype=dtype), 0), (nd.ones(shape, dtype=dtype), 1)]:
        assert_array_equal(array.asnumpy(), np.full(shape, value, dtype), strict=True)
    assert nd.empty(shape, dtype=dtype).shape == shape


def test_integers_stay_exact_in_an_integer_array():
    assert nd.array([BIG], dtype="int32").asscalar() == BIG
    assert nd.full(2, 2**62 + 1, dtype="int64").asnumpy().tolist() == [2**62 + 1] * 2


def test_the_default_dtype_warns_at_the_callers_line_if_it_changes_an_integer():
    with pytest.warns(opreg.OpregWarning, match=str(BIG)) as caught:
        nd.array([2, BIG])
    assert caught[0].filename == __file__
    assert nd.array([2**30]).asscalar() == 2**30
    assert nd.array([BIG], dtype="float32").asscalar() == 2**24


@pytest.mark.parametrize("kind", [list, np.array, lambda ids: nd.array(ids, dtype="int64")])
def test_assignment_refuses_to_round_integers(kind):
    target = nd.zeros(2)
    with pytest.raises(ValueError, match=f"float32 cannot hold the integer {BIG}"):
        assign_exactly(target, kind([1, BIG]))
    with pytest.raises(ValueError, match=f"float32 cannot hold the integer {BIG}"):
        target[:] = kind([1, BIG])
    assert_array_equal(target.asnumpy(), [0, 0])
    assign_exactly(target, kind([1, BIG + 1]))
    assert_array_equal(target.asnumpy(), [1, BIG + 1])


def test_assign_exactly_does_not_broadcast_and_takes_any_storage():
    target = nd.zeros((2, 2), stype="csr")
    with pytest.raises(ValueError, match=r"\(2,\) do not fit.*\(2, 2\)"):
        assign_exactly(target, [1, 2])
    for source in (np.eye(2), scipy.sparse.eye_array(2), nd.eye(2).tostype("row_sparse")):
        target[:] = 0
        assign_exactly(target, source)
        assert_array_equal(target.asnumpy(), np.eye(2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nd.array([[1], [2, 3]]), "not an array of numbers"),
        (lambda: nd.array(["one"]), "not an array of numbers"),
        (lambda: nd.array([1j]), "real numbers"),
        (lambda: nd.array(None), "real numbers"),
        (lambda: nd.array([300], dtype="int8"), "int8 cannot hold the integer 300"),
        (lambda: nd.array([1], dtype="float128"), "not a supported dtype"),
        (lambda: nd.array([1], ctx="cpu"), "ctx must be"),
        (lambda: nd.zeros((2, -1)), "shape"),
        (lambda: nd.zeros(2.5), "shape"),
        (lambda: nd.zeros((2**40, 2**40)), "too large"),
        (lambda: nd.zeros(3, stype="coo"), "stype must be"),
        (lambda: nd.NDArray([1]), "nd.array"),
        (lambda: nd.ones(2).asscalar(), "not one number"),
        (lambda: bool(nd.ones(2)), "not one number"),
        (lambda: len(nd.ones(())), "rank 0"),
        (lambda: nd.ones(2).copyto(nd.ones(3)), "cannot copy"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(opreg.OpregError, match=message):
        make()


def test_python_conversions():
    assert (float(nd.array([2.5])), int(nd.array([[7]])), bool(nd.zeros(1))) == (2.5, 7, False)
    assert len({nd.ones(2), nd.ones(2)}) == 2


def test_repr():
    assert repr(nd.array([[1, 2]])) == "[[1. 2.]]\n<NDArray 1x2 float32 @cpu(0)>"
    huge = nd.sparse.row_sparse_array(([[1, 2]], [5]), shape=(10**12, 2))
    assert repr(huge) == "2 stored values\n<RowSparseNDArray 1000000000000x2 float32 @cpu(0)>"


def test_a_numpy_operand_on_the_left_gives_an_ndarray():
    assert_array_equal((np.float32(2) * nd.ones(2)).asnumpy(), [2, 2])


def test_in_place_operators_write_through_views():
    array, expected = nd.array(np.arange(6).reshape(2, 3)), np.arange(6.0).reshape(2, 3)
    view = array[1]
    for x, row in [(array, nd.array([1, 2, 4])), (expected, np.array([1, 2, 4]))]:
        x += row
        x *= 3
        x -= 1
        x /= row
        x **= 2
        x %= 64
    assert_array_equal(view.asnumpy(), expected[1])
    with pytest.raises(ValueError, match="shape"):
        view += array


def test_fillers_take_out_and_numpys_names_for_types():
    out = nd.empty(2, dtype="double")
    assert nd.full(2, 0.1, out=out) is out and out.asnumpy().tolist() == [0.1, 0.1]
    assert not nd.zeros(2, dtype="f8", out=out).asnumpy().any()
    with pytest.raises(ValueError, match=r"out is default float64\[2\]"):
        nd.ones(3, out=out)
