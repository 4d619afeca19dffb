"""Sparse constructors check, sort and merge, so that kernels can trust what is stored."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import nd
import opreg
from nd.sparse import csr_matrix, row_sparse_array

DENSE = np.array([[0, 1, 2], [0, 0, 0], [3, 0, 4]], "float64")


def test_rows_are_sorted_and_repeats_summed():
    array = row_sparse_array(([1, 2, 5], [2, 0, 0]))
    assert isinstance(array, nd.RowSparseNDArray)
    assert_array_equal(array.asnumpy(), np.float32([7, 0, 1]), strict=True)
    assert array.indices.asnumpy().tolist() == [0, 2]


def test_columns_are_sorted_and_repeats_summed():
    for parts in [
        ([1, 2, 5, 4], [2, 0, 2, 1], [0, 3, 4]),
        ([4, 1, 2, 5], ([1, 0, 0, 0], [1, 2, 0, 2])),
    ]:
        array = csr_matrix(parts)
        assert_array_equal(array.asnumpy(), [[2, 0, 6], [0, 4, 0]])
        assert array.indices.asnumpy().tolist() == [0, 2, 1]
        assert array.indptr.asnumpy().tolist() == [0, 2, 3]


@pytest.mark.parametrize("make", [csr_matrix, row_sparse_array])
def test_from_whole_arrays(make):
    for source in (DENSE, nd.array(DENSE, dtype="float64"), scipy.sparse.coo_array(DENSE)):
        assert_array_equal(make(source).asnumpy(), DENSE, strict=True)
    assert make(DENSE.tolist()).dtype is np.float32
    assert make((4, 2)).data.size == 0


def test_nothing_stored():
    assert row_sparse_array(([], []), shape=(3, 2)).data.shape == (0, 2)
    assert_array_equal(csr_matrix(([], [], [0, 0]), shape=(1, 2)).asnumpy(), [[0, 0]])


def test_constructors_copy_their_parts():
    data, rows, indptr = np.ones(2, "float32"), np.array([0, 1]), np.array([0, 2])
    arrays = row_sparse_array((data, rows)), csr_matrix((data, rows, indptr))
    data[:] = rows[:] = indptr[:] = 99
    assert [array.asnumpy().tolist() for array in arrays] == [[1, 1], [[1, 1]]]


@pytest.mark.parametrize("stype", ["row_sparse", "csr"])
def test_data_is_shared_and_indices_are_not(stype):
    array = nd.array(DENSE).tostype(stype)
    array.indices[:] = 10**6
    array.data[:] *= 2
    assert_array_equal(array.asnumpy(), 2 * DENSE)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil"])
def test_scipy_in_and_out(form):
    array = nd.array(scipy.sparse.csr_array(DENSE).asformat(form))
    assert isinstance(array, nd.CSRNDArray)
    array.asscipy().data[:] = 0
    assert_array_equal(array.asscipy().toarray(), DENSE, strict=True)
    assert array.astype("float16").asscipy().dtype == np.float32


def test_rows_of_a_csr_array():
    array = csr_matrix(DENSE)
    for key, rows in [(slice(1, 9), [1, 2]), (-1, [2]), (slice(2, 1), []), (slice(7, 9), [])]:
        assert array[key].stype == "csr"
        assert_array_equal(array[key].asnumpy(), DENSE[rows])


def test_retain():
    assert_array_equal(row_sparse_array(DENSE).retain(nd.array([2])).data.asnumpy(), DENSE[2:])


def test_a_huge_array_is_never_made_dense():
    array = row_sparse_array(([[3, 4]], [2**24 + 1]), shape=(10**12, 2))
    array *= 2
    array[:] = array.astype("float64").copy()
    assert array.indices.asscalar() == 2**24 + 1
    assert array.data.asnumpy().tolist() == [[6, 8]]
    array[:] = 0
    assert array.data.size == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: row_sparse_array(([1], [3]), shape=(3,)), "row 3 is outside"),
        (lambda: row_sparse_array(([1], [-1])), "row -1 is outside"),
        (lambda: row_sparse_array(([1], [0.5]), shape=(3,)), "not a whole number"),
        (lambda: row_sparse_array(([1, 2], [0]), shape=(3,)), "do not make rows"),
        (lambda: row_sparse_array(([[1, 2]], [0]), shape=(3, 3)), "do not make rows"),
        (lambda: row_sparse_array(([1], [0], [0])), "data, indices"),
        (lambda: row_sparse_array(DENSE, shape=(2, 2)), "source has the shape"),
        (lambda: csr_matrix(([1], [3], [0, 1]), shape=(1, 3)), "column 3 is outside"),
        (lambda: csr_matrix(([1, 1], [0, 1], [0, 2, 1]), shape=(2, 3)), "indptr must rise"),
        (lambda: csr_matrix(([1], [0], [0, 1]), shape=(2, 3)), "do not make a csr"),
        (lambda: csr_matrix(([1], ([2], [0])), shape=(2, 3)), "row 2 is outside"),
        (lambda: csr_matrix(([1], ([0, 1], [0]))), "one length"),
        (lambda: csr_matrix(np.ones(3)), "cannot have the shape"),
        (lambda: nd.sparse.array(DENSE), "takes a sparse array"),
        (lambda: csr_matrix(DENSE)[::2], "a run of them"),
        (lambda: csr_matrix(DENSE)[3], "its 3 rows"),
        (lambda: row_sparse_array(DENSE)[0], "retain"),
        (lambda: csr_matrix(DENSE).__setitem__(0, 1), "assigned whole"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(opreg.OpregError, match=message):
        make()


@pytest.mark.parametrize("seed", range(3))
def test_rows_gained_in_any_order_read_as_sorted(seed):
    rng, shape = np.random.default_rng(seed), (60, 3)
    weight, mom = (nd.sparse.zeros("row_sparse", shape) for _ in range(2))
    dense, dense_mom, seen = nd.zeros(shape), nd.zeros(shape), set()
    for step in range(25):
        ids = rng.integers(60, size=4)
        grad = row_sparse_array((rng.normal(size=(4, 3)).astype("float32"), ids), shape=shape)
        for w, m in ((weight, mom), (dense, dense_mom)):
            nd.sgd_mom_update(w, grad, m, out=w, lr=0.1, momentum=0.9)
        seen.update(ids.tolist())
        some, wanted = rng.integers(60, size=9), dense.asnumpy()
        assert_array_equal(nd.Embedding(nd.array(some), weight, 60, 3).asnumpy(), wanted[some])
        assert_array_equal(weight.retain(nd.array(some)).data.asnumpy(), wanted[np.unique(some)])
        picks = csr_matrix(np.eye(60, dtype="float32")[some])
        assert_array_equal(nd.dot(picks, weight).asnumpy(), wanted[some])
        if step % 6 == 0:
            assert_array_equal(mom.data.asnumpy(), dense_mom.asnumpy()[sorted(seen)])
            assert weight.indices.asnumpy().tolist() == sorted(seen)


@pytest.mark.parametrize(("dtype", "number"), [("int32", 0.5), ("float16", 1e-9)])
def test_a_comparison_gives_the_dense_answer_where_the_number_rounds_to_zero(dtype, number):
    dense = nd.array([[0, 0], [1, 0]], dtype=dtype)
    assert (dense.tostype("csr") >= number).asnumpy().tolist() == (
        dense >= number
    ).asnumpy().tolist()


def test_csr_rows_taken_by_a_matrix_of_ids_are_dense():
    table, ids = nd.array([[0, 1], [2, 0]]).tostype("csr"), nd.array([[1], [0]])
    with pytest.warns(opreg.StorageFallbackWarning):
        assert nd.take(table, ids).asnumpy().tolist() == [[[2, 0]], [[0, 1]]]
