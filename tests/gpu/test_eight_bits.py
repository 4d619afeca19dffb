"""8-bit states take the same codes on the GPU as on the CPU."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nd
import opreg
from operators.optimizers.adam import adam_rule
from opreg.core.dtypes import FLOAT32
from opreg.kernel.cuda import source_of
from opreg.kernel.program import Reach
from opreg.rules import variants
from tests.gpu.programs import program_of
from tests.gpu.test_nvrtc import compiled


@pytest.mark.parametrize("sparse", [False, True])
def test_codes_and_weights_agree(sparse, gpu):
    found = []
    for ctx in (gpu, opreg.cpu()):
        rng, shapes = (
            np.random.default_rng(0),
            [(6, 45), (6, 48), (6, 64), *[(1003,)] * (not sparse)],
        )
        params = [nd.array(rng.normal(size=shape), ctx) for shape in shapes]
        optimizer = nd.optim.Adam(params, state_dtype="int8")
        for _ in range(3):
            for param in params:
                values = rng.normal(size=param.shape) * np.exp(3 * rng.normal(size=param.shape))
                values[2] = 0
                param.grad = nd.array(values, ctx).tostype("row_sparse" if sparse else "default")
            optimizer.step()
        states = [v for param in params for k, v in optimizer.state[param].items() if k != "step"]
        found.append([each.asnumpy() for each in (*params, *states)])
    for ours, theirs in zip(*found, strict=True):
        assert_array_equal(ours, theirs)


def test_nvrtc_compiles_them():
    op = variants.in_eight_bits(variants.rounding_stochastically(adam_rule.op))
    dtypes = [FLOAT32] * 2 + [np.dtype("int8"), np.dtype("int16")] * 2
    kernels = [op.rule.kernel("adam", op.parse({"lr": 1}), dtypes, r) for r in (None, Reach.SUMMED)]
    ptx, _ = compiled(program_of(list(map(source_of, kernels))), "compute_80")
    assert ptx.count(".entry") == 2
