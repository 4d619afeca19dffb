"""Sparse ops that merge, search and gather sorted ids, against dense NumPy, on both back ends."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import nd
from opreg.kernel.backends import cpu_backend

ROWS = 70
ids = st.lists(st.integers(0, ROWS - 1), max_size=ROWS)
layouts = st.tuples(
    st.sampled_from([1, 3, 16, 70]), st.sampled_from(["float32", "float16", "int64", "float64"])
)
each_backend = pytest.mark.parametrize("backend", ["llvm", "numpy"])
quick = settings(max_examples=30, deadline=None, derandomize=True)


def table(rows, width, dtype, seed=0):
    """A dense table that is not zero just in some rows, and the same as row_sparse."""
    dense = np.zeros((ROWS, width), dtype)
    dense[rows] = np.random.default_rng(seed).integers(1, 9, (len(rows), width))
    return dense, nd.array(dense, dtype=dtype).tostype("row_sparse")


@each_backend
@quick
@given(st.lists(ids, min_size=2, max_size=4), layouts)
def test_a_sum_stores_the_union(backend, lists, layout):
    with cpu_backend(backend):
        dense, sparse = zip(*(table(own, *layout, at) for at, own in enumerate(lists)), strict=True)
        added = sparse[0].copy()
        for each in sparse[1:]:
            nd.identity(each, out=added, req="add")
        for total in (nd.add_n(*sparse), added):
            assert total.indices.asnumpy().tolist() == sorted(set().union(*lists))
            assert_array_equal(total.asnumpy(), sum(dense))
        for before, after in zip(dense, sparse, strict=True):
            assert_array_equal(after.asnumpy(), before)


@each_backend
@quick
@given(ids, ids, layouts)
def test_retain_and_lookup_give_zeros_for_absent_rows(backend, stored, wanted, layout):
    with cpu_backend(backend):
        (dense, sparse), indices = table(stored, *layout), nd.array(wanted, dtype="int64")
        kept = sparse.retain(indices)
        assert kept.indices.asnumpy().tolist() == sorted(set(wanted))
        assert_array_equal(kept.data.asnumpy(), dense[sorted(set(wanted))])
        found = nd.Embedding(indices, sparse, input_dim=ROWS, output_dim=layout[0])
        assert_array_equal(found.asnumpy(), dense[wanted])


def test_ids_near_the_end_of_int64():
    top = 2**60
    first, second = (
        nd.sparse.row_sparse_array(([1.0, 2.0], own), shape=(top,))
        for own in ([0, top - 1], [top - 2, top - 1])
    )
    total = first + second
    assert total.indices.asnumpy().tolist() == [0, top - 2, top - 1]
    kept = total.retain(nd.array([top - 1, 5], dtype="int64"))
    assert kept.data.asnumpy().tolist() == [0, 4]


def test_a_row_is_stored_for_any_element_that_is_not_zero():
    dense = np.zeros((5, 20), "float32")
    dense[[0, 1, 2, 4], [19, 0, 7, 3]] = np.nan, 1e-45, -0.0, -np.inf
    assert nd.array(dense).tostype("row_sparse").indices.asnumpy().tolist() == [0, 1, 4]


def test_a_csr_product_follows_what_the_matrix_stores():
    matrix, vector = nd.array([[1, 0], [0, 2]]).tostype("csr"), nd.array([[3], [5]])
    assert nd.dot(matrix, vector).asnumpy().tolist() == [[3], [10]]
    matrix.data[:] = 1
    assert nd.dot(matrix, vector).asnumpy().tolist() == [[3], [5]]
    matrix[:] = nd.array([[0, 0], [4, 1]])
    assert nd.dot(matrix, vector).asnumpy().tolist() == [[0], [17]]
