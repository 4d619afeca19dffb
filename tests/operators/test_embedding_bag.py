"""Pooling at every width that the drivers treat differently, against a loop over the bags."""

import numpy as np
import pytest

import nd
from opreg.kernel.backends import cpu_backend


@pytest.mark.parametrize("backend", ["llvm", "numpy"])
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("weighted", [False, True])
def test_bags_of_any_width_and_size(backend, mode, weighted):
    rng = np.random.default_rng(0)
    bounds = np.cumsum([0, 0, 3, 0, 40, 1, 0, 0])
    ids, factors = rng.integers(9, size=44), rng.random(44, "f4") if weighted else np.ones(44)
    for width in (1, 7, 16, 64, 85, 1024, 1109):
        table = rng.standard_normal((9, width), "f4")
        given = [nd.array(each, dtype=each.dtype) for each in (ids, bounds[:-1], table, factors)]
        with cpu_backend(backend):
            found = nd.EmbeddingBag(
                *given[: 3 + weighted], input_dim=9, output_dim=width, mode=mode
            ).asnumpy()
        for row, bag in zip(found, map(slice, bounds[:-1], bounds[1:]), strict=True):
            size = max(len(ids[bag]), 1) if mode == "mean" else 1
            np.testing.assert_allclose(row, factors[bag] @ table[ids[bag]] / size, atol=2e-5)
        assert not np.signbit(found[0]).any()
