"""Keyed rows against Python's dict, on both back ends."""

from collections import OrderedDict

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_array_equal

import opreg
from opreg.core.dtypes import FLOAT64, INT64
from opreg.kernel.backends import cpu_backend
from opreg.storage import KeyedRows
from opreg.storage.initial import normal_rows

EXTREMES = [0, -1, 1, -(2**63), 2**63 - 1]


@pytest.fixture(params=["llvm", "numpy"])
def backend(request):
    with cpu_backend(request.param):
        yield


def counting(**options):
    rows = KeyedRows(**options)
    rows.add_column("own", (), INT64, lambda ids: ids)
    rows.add_column("visits", (2,), FLOAT64, 0.5)
    return rows


@pytest.mark.parametrize("capacity", [None, 40, 300])
def test_rows_follow_a_dict_in_order_of_use(backend, capacity):
    rng, rows, visits = np.random.default_rng(0), counting(capacity=capacity), OrderedDict()
    pool = np.concatenate([EXTREMES, rng.integers(-(2**63), 2**63, 400), np.arange(2, 300) << 40])
    for _ in range(200):
        ids = rng.choice(pool, rng.integers(41))
        assert_array_equal(rows.locate(ids, add=False) >= 0, [each in visits for each in ids])
        places = rows.locate(ids)
        np.add.at(rows.columns["visits"].dense.array, places, 1)
        for each in ids.tolist():
            visits[each] = visits.pop(each, 0.5) + 1
        while capacity and len(visits) > capacity:
            visits.popitem(last=False)
        assert_array_equal(rows.columns["own"].read(places), ids)
        found = rows.columns["visits"].read(slice(rows.count))[:, 1]
        assert dict(zip(rows.ids.tolist(), found, strict=True)) == visits
    assert rows.size <= (capacity or 2 * rows.count)


def test_a_refused_lookup_changes_nothing():
    rows = counting(capacity=3)
    rows.locate(np.array([7, 8, 9]))
    with pytest.raises(opreg.OpregError, match="4 distinct ids .* the capacity is 3"):
        rows.locate(np.array([7, 7, 1, 2, 3]))
    with pytest.raises(opreg.OpregError, match="must be integers, not float64"):
        rows.locate(np.array([1.0]))
    rows.locate(np.array([5]))
    assert sorted(rows.ids) == [5, 8, 9]


def test_ids_of_any_integer_layout_are_the_same_keys():
    rows, ids = counting(), np.array([3, -1, 5, 3])
    places = rows.locate(ids)
    for same in (ids.astype(">i4"), ids.astype("u8"), np.repeat(ids, 2)[::2], ids.reshape(2, 2)):
        assert_array_equal(rows.locate(same), places)


def test_initial_rows_are_normal_and_depend_on_id_and_seed_alone():
    ids = np.arange(20_000)
    rows = normal_rows(ids, 7, seed=1)
    assert scipy.stats.kstest(rows.ravel(), "norm").pvalue > 0.01
    others = np.hstack([rows, np.roll(rows, 1, axis=0), normal_rows(ids, 7, seed=2)])
    assert abs(np.corrcoef(others.T) - np.eye(21)).max() < 0.03
    assert_array_equal(normal_rows(np.array([19_999, 4]), 7, seed=1), rows[[19_999, 4]])
