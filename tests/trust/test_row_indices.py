"""No index reaches a kernel unchecked, whenever it went bad."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nd
import opreg
import sym
from tests.trust.buffers import Guarded

BAD_ROWS = [4, -1, 2**31, 2**32 + 1, -(2**63), 2**63 - 1]
SIZES = {"input_dim": 4, "output_dim": 3}


@pytest.mark.parametrize("row", [*BAD_ROWS, 0.5, np.nan, np.inf, np.uint64(2**64 - 1)])
def test_constructors_refuse(row):
    ids = np.array([row])
    for make in (
        lambda: nd.sparse.row_sparse_array((np.ones((1, 3)), ids), shape=(4, 3)),
        lambda: nd.sparse.csr_matrix(([1], ids, [0, 1]), shape=(1, 4)),
        lambda: nd.sparse.csr_matrix(([1], (ids, [0])), shape=(4, 1)),
        lambda: nd.sparse.csr_matrix(([1], [0], np.concatenate([ids * 0, ids])), shape=(1, 1)),
    ):
        with np.errstate(all="ignore"), pytest.raises(opreg.OpregError):
            make()


@pytest.mark.parametrize("row", BAD_ROWS)
@pytest.mark.parametrize("given", [np.asarray, nd.from_numpy])
def test_rows_changed_after_construction_do_not_reach_an_update(row, given):
    ids, table = np.array([1, 3]), Guarded(np.zeros((4, 3), "float32"))
    grad = nd.sparse.row_sparse_array((np.ones((2, 3), "float32"), given(ids)), shape=(4, 3))
    ids[:] = np.asarray(grad.indices)[:] = row
    nd.sgd_update(table.array, grad, lr=1, out=table.array)
    assert_array_equal(table.array[:, 0], [0, -1, 0, -1])
    assert table.guards_are_intact()


def test_a_matrix_changed_after_construction_does_not_reach_a_product():
    source = nd.array(np.eye(3)).tostype("csr").asscipy()
    matrix = nd.array(source)
    exported = matrix.asscipy()
    for part in (matrix.indices, matrix.indptr, source.indices, source.indptr, exported.indices):
        np.asarray(part)[1:] = 2**30
    assert_array_equal(nd.dot(matrix, nd.ones((3, 2))).asnumpy(), 1)
    with pytest.raises(opreg.OpregError, match="outside"):
        nd.array(exported)


@pytest.mark.parametrize("row", BAD_ROWS)
@pytest.mark.parametrize("bags", [False, True])
def test_ids_changed_between_the_passes_are_refused(row, bags):
    ids, table = np.array([1, 3]), nd.ones((4, 3))
    table.attach_grad(stype="row_sparse")
    with nd.autograd.record():
        if bags:
            found = nd.EmbeddingBag(ids, nd.zeros(1), table, **SIZES)
        else:
            found = nd.Embedding(ids, table, sparse_grad=True, **SIZES)
    ids[1] = row
    with pytest.raises(IndexError, match=f"{row} is outside"):
        found.backward()
    assert not table.grad.data.size


@pytest.mark.parametrize("row", BAD_ROWS)
def test_ids_changed_after_binding_are_refused_and_the_executor_recovers(row):
    ids, memory, table = np.array([1, 3]), Guarded(np.zeros((4, 3), "float32")), sym.var("table")
    loss = sym.sum(sym.Embedding(sym.var("ids"), table, sparse_grad=True, **SIZES))
    step = sym.sgd_update(table, sym.grad(loss, table), lr=1, out=table)
    arrays = {"ids": nd.from_numpy(ids), "table": nd.from_numpy(memory.array)}
    executor = step.bind(opreg.cpu(), arrays)
    ids[1] = row
    with pytest.raises(IndexError, match=f"{row} is outside"):
        executor.forward()
    assert memory.is_unchanged()
    ids[1] = 2
    executor.forward()
    assert_array_equal(memory.array[:, 0], [0, -1, -1, 0])


@pytest.mark.filterwarnings("ignore:Setting the shape")
def test_an_array_cannot_be_resized_or_retyped_under_a_repeated_call():
    memory = np.ones(8, "float32")
    weight, grad = nd.from_numpy(memory), nd.ones(8)
    nd.sgd_update(weight, grad, lr=1, out=weight)
    with pytest.raises(ValueError, match="resize"):
        memory.resize(2)
    np.asarray(weight).shape = (2, 4)
    nd.sgd_update(weight, grad, lr=1, out=weight)
    assert weight.asnumpy().tolist() == [-1] * 8


def test_a_refused_row_leaves_a_separate_out_alone():
    counts, out = np.ones(4), Guarded(np.zeros(4))
    others = np.zeros(4, "int64"), np.array([7]), np.array([5])
    with pytest.raises(IndexError, match="7 is outside"):
        nd.op._count_rows(counts, *others, counter_halflife=4, out=out.array)
    assert out.is_unchanged()
