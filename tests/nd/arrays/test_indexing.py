"""Indexing means what it does in NumPy; only the sharing and single elements are MXNet's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import basic_indices
from numpy.testing import assert_array_equal

import nd
import opreg

X = np.arange(24, dtype="float32").reshape(2, 3, 4)
ADVANCED = [
    [1, 0, 1],
    [],
    (slice(None), [2, -3]),
    ([0, 1], slice(None), [3, 0]),
    (..., np.array([[0], [3]])),
    (1, [0, 0], None),
    X > 9,
    (slice(None), np.array([True, False, True])),
]


def check_against_numpy(key):
    array = nd.array(X)
    array.attach_grad()
    with nd.autograd.record():
        part = array[key]
    assert_array_equal(part.asnumpy(), np.atleast_1d(X[key]), strict=True)

    head = np.arange(1, part.size + 1, dtype="float32").reshape(np.shape(X[key]))
    part.backward(nd.array(head.reshape(part.shape)))
    expected = np.zeros_like(X)
    np.add.at(expected, key, head)
    assert_array_equal(array.grad.asnumpy(), expected)

    expected = X.copy()
    expected[key] = -X[key]
    array[key] = -array[key]
    assert_array_equal(array.asnumpy(), expected)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(basic_indices(X.shape, allow_newaxis=True))
def test_basic_keys(key):
    check_against_numpy(key)


@pytest.mark.parametrize("key", ADVANCED, ids=range(len(ADVANCED)))
def test_advanced_keys(key):
    check_against_numpy(key)


def test_ndarrays_index_as_whole_numbers():
    assert_array_equal(nd.array(X)[:, nd.array([2, 0])].asnumpy(), X[:, [2, 0]])


@pytest.mark.parametrize(
    ("derive", "shares"),
    [
        (lambda x: x[1], True),
        (lambda x: x[1, 1:], True),
        (lambda x: x[1, 2, 3], True),
        (lambda x: x.reshape(-1, 4), True),
        (lambda x: x.detach(), True),
        (lambda x: x[:, 1], False),
        (lambda x: x[[1]], False),
        (lambda x: x.copy(), False),
    ],
)
def test_only_contiguous_selections_share_memory(derive, shares):
    array = nd.array(X)
    derive(array)[:] = -1
    assert (array.asnumpy() == -1).any() == shares


def test_an_overlapping_assignment_reads_before_it_writes():
    array = nd.arange(5)
    array[[1, 2, 3, 4]] = array[:4]
    array[1:] = array[:4]
    assert_array_equal(array.asnumpy(), [0, 0, 0, 1, 2])


def test_rank_0():
    array = nd.array(3)
    array[...] = array[()] + 1
    assert_array_equal(array.asnumpy(), np.float32(4), strict=True)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (2, "index 2 is outside axis 0"),
        ((..., -5), "index -5 is outside axis 2"),
        ((None, 0, [0, 3]), "index 3 is outside axis 1"),
        ((0, 0, 0, 0), "too many"),
        ([0.5], "not a whole number"),
        ([float("nan")], "not a whole number"),
        ("a", "not an index"),
        (slice(0, 1, 0), "not an index"),
        (True, "not an index"),
        ([True], "mask"),
        (([0, 1], [0, 1, 2]), "do not broadcast"),
    ],
)
def test_bad_keys(key, message):
    array = nd.array(X)
    for use in (lambda: array[key], lambda: array.__setitem__(key, 0)):
        with pytest.raises(IndexError, match=message) as caught:
            use()
        assert isinstance(caught.value, opreg.OpregError)
    assert_array_equal(array.asnumpy(), X)


def test_values_that_do_not_fit():
    with pytest.raises(opreg.OpregError, match=r"shape \(3,\) do not fit .* \(3, 4\)"):
        nd.array(X)[0] = [1, 2, 3]
