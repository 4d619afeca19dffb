"""Sample calls of the ops for sparse and mixed-precision training."""

import numpy as np

from tests.samples.tensor import spaced


def samples(rng):
    x, y = spaced(rng, 4, 3), spaced(rng, 4, 3, low=1, high=3)
    for options in ({}, {"axis": 0}, {"axis": 1, "keepdims": True}):
        yield "_square_sum", [x], options
    yield "_square_sum_backward", [y[0], x], {"axis": 0}
    yield "_contrib_getnnz", [x], {"axis": 1}
    yield "_scatter_plus_scalar", [x], {"scalar": 2}
    yield "_scatter_minus_scalar", [x], {"scalar": 2}
    for name in ("_scatter_elemwise_div", "_identity_with_attr_like_rhs", "_backward_mul"):
        yield name, [x, y], {}
    yield "_contrib_quadratic", [x], {"a": 2, "b": -1, "c": 0.5}
    yield "_backward_relu", [x, y], {}
    yield "_backward_clip", [y, x], {"a_min": -1, "a_max": 0.5}
    ids = np.array([3, 0, 3], "int32")
    yield "_contrib_SparseEmbedding", [ids, x], {"input_dim": 4, "output_dim": 3}
    yield "_split_v2", [x], {"indices": (0, 1, 3), "axis": 0}
    yield "_split_v2", [x], {"indices": (0, 1, 2), "squeeze_axis": True}
    yield "_split_v2", [x], {"indices": (), "sections": 2, "axis": 0}
    yield "amp_cast", [x], {"dtype": "float64"}
    yield "amp_multicast", [x, y[0].astype("float64")], {"num_outputs": 2}
    yield "multi_all_finite", [x, y[0]], {"num_arrays": 2}
