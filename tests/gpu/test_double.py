"""The double is worth something only if it is as strict as CuPy."""

import numpy as np
import pytest

from opreg.device.context import activated, array_module, sparse_module
from tests.gpu.dtypes import BFLOAT16


@pytest.mark.parametrize(
    "mistake",
    [
        lambda xp, a: np.asarray(a),
        lambda xp, a: a + np.ones(4),
        lambda xp, a: np.ones(4) * a,
        lambda xp, a: xp.where(a > 0, a, np.ones(4)),
        lambda xp, a: xp.concatenate([a, np.ones(4)]),
        lambda xp, a: a.__setitem__(..., np.ones(4)),
        lambda xp, a: xp.sum([1, 2]),
        lambda xp, a: xp.add(a, [1, 2, 3, 4]),
        lambda xp, a: xp.add(a, a, out=a, where=a > 0),
        lambda xp, a: a.max(initial=0),
        lambda xp, a: xp.take(a, xp.arange(2), mode="clip"),
        lambda xp, a: xp.maximum.reduceat(a, xp.arange(2)),
        lambda xp, a: xp.insert,
        lambda xp, a: xp.random.default_rng(0).normal,
        lambda xp, a: a.flags.writeable,
        lambda xp, a: range(xp.arange(3)[1]),
        lambda xp, a: xp.array(["text"]),
    ],
)
def test_what_cupy_refuses_is_refused(mistake, gpu):
    """On a real GPU, this checks the list itself."""
    xp = array_module(gpu)
    with activated(gpu), pytest.raises((TypeError, ValueError, AttributeError, RuntimeError)):
        mistake(xp, xp.ones(4))


@pytest.mark.parametrize("dtype", ["int32", "float16", BFLOAT16])
def test_sparse_matrices_hold_few_types(dtype, gpu):
    xp = array_module(gpu)
    with activated(gpu):
        parts = xp.ones(1, dtype), xp.zeros(1, "int64"), xp.arange(2)
        with pytest.raises(ValueError, match="are supported"):
            sparse_module(gpu).csr_matrix(parts, shape=(1, 1))


def test_indices_wrap_and_reductions_stay_on_the_device(gpu):
    xp = array_module(gpu)
    with activated(gpu):
        values = xp.arange(6).reshape(2, 3)
        assert values[:, xp.array([4, -5])].tolist() == [[1, 1], [4, 4]]
        assert isinstance(values.sum(), xp.ndarray)
        assert isinstance(values[1, 2], xp.ndarray)


def test_waits_are_counted_and_other_devices_refused(gpu, record):
    xp = array_module(gpu)
    with activated(gpu):
        values = xp.arange(4) * 2
        assert not record.waits
        values[values > 1], bool(values.any()), xp.unique(values), values.get()
    assert len(record.waits) == 4
    with pytest.raises(ValueError, match="not the current one"):
        values + 1
