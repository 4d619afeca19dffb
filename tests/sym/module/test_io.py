"""NDArrayIter and what it hands out."""

import operator

import numpy as np
import pytest
import scipy.sparse

import opreg as mx

ITEMS = np.arange(7)


def epoch(batches):
    """Each batch's items and its padding."""
    found = [(batch.data[0].asnumpy().tolist(), batch.pad) for batch in batches]
    batches.reset()
    return found


def test_a_short_batch_is_filled_from_the_start():
    batches = mx.io.NDArrayIter(ITEMS, batch_size=3)
    assert operator.length_hint(batches) == 3
    assert epoch(batches) == epoch(batches) == [([0, 1, 2], 0), ([3, 4, 5], 0), ([6, 0, 1], 2)]
    assert epoch(mx.io.NDArrayIter(ITEMS[:2], batch_size=5)) == [([0, 1, 0, 1, 0], 3)]


def test_a_short_batch_is_dropped():
    batches = mx.io.NDArrayIter(ITEMS, batch_size=3, last_batch_handle="discard")
    assert epoch(batches) == epoch(batches) == [([0, 1, 2], 0), ([3, 4, 5], 0)]


def test_a_short_batch_begins_the_next_epoch():
    batches = mx.io.NDArrayIter(ITEMS, batch_size=3, last_batch_handle="roll_over")
    seen = [item for _ in range(3) for items, _ in epoch(batches) for item in items]
    assert seen == [*ITEMS] * 3


def test_shuffling_keeps_pairs_and_follows_the_seed():
    def two_epochs():
        mx.random.seed(3)
        batches = mx.io.NDArrayIter(np.arange(40), -np.arange(40), 40, shuffle=True)
        for _ in range(2):
            (batch,) = batches
            assert (batch.data[0].asnumpy() == -batch.label[0].asnumpy()).all()
            yield batch.data[0].asnumpy().tolist()
            batches.reset()

    first, second = two_epochs()
    assert first != second
    assert sorted(first) == sorted(second) == list(range(40))
    assert list(two_epochs()) == [first, second]


@pytest.mark.parametrize(
    ("given", "kept"),
    [("int64", "int64"), ("uint8", "uint8"), ("uint32", "int64"), ("float64", "float32")],
)
def test_integers_stay_integers(given, kept):
    batches = mx.io.NDArrayIter(ITEMS.astype(given))
    assert batches.provide_data[0].dtype == next(batches).data[0].dtype == np.dtype(kept)


def test_ids_beyond_float32_are_exact():
    assert epoch(mx.io.NDArrayIter(np.array([2**40 + 1]))) == [([2**40 + 1], 0)]


def test_inputs_are_named_as_in_mxnet():
    table = np.zeros((4, 5))
    batches = mx.io.NDArrayIter([table, mx.nd.zeros(4)], {"b": table, "a": table[:, 0]}, 2)
    assert batches.provide_data == [("_0_data", (2, 5)), ("_1_data", (2,))]
    assert batches.provide_label == [("a", (2,)), ("b", (2, 5))]
    assert mx.io.NDArrayIter([table], table).provide_label == [("softmax_label", (1, 5))]


@pytest.mark.parametrize("wrap", [scipy.sparse.coo_matrix, lambda x: mx.nd.array(x).tostype("csr")])
def test_sparse_rows_stay_sparse(wrap):
    _, batch = mx.io.NDArrayIter(wrap(np.eye(3)), batch_size=2)
    assert batch.data[0].stype == "csr"
    assert batch.data[0].asnumpy().tolist() == [[0, 0, 1], [1, 0, 0]]


def test_a_batch_is_a_copy():
    source = np.zeros((2, 2), "float32")
    next(mx.io.NDArrayIter(source, batch_size=2)).data[0][:] = 1
    assert not source.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": ITEMS[:3]}, r"softmax_label has shape \(3,\)"),
        ({"batch_size": 0}, "int >= 1"),
        ({"last_batch_handle": "keep"}, "got 'keep'"),
        ({"batch_size": 8, "last_batch_handle": "discard"}, "7 items do not fill a batch of 8"),
        ({"data": ITEMS[:0]}, "needs data"),
        ({"data": None}, "needs data"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(mx.OpregError, match=f"NDArrayIter: .*{message}"):
        mx.io.NDArrayIter(**{"data": ITEMS, **options})


def test_a_batch_takes_lists():
    with pytest.raises(mx.OpregError, match="data must be a list of arrays"):
        mx.io.DataBatch(mx.nd.zeros(2))
