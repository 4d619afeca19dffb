"""The common helpers of MXNet's `mx.test_utils`, so that tests written for MXNet run."""

import os

import numpy as np

import opreg as mx
from sym.test_utils.comparing import (
    almost_equal,
    assert_allclose,
    assert_almost_equal,
    assert_almost_equal_ignore_nan,
    assert_exception,
    assign_each,
    assign_each2,
    compare_ndarray_tuple,
    compare_optimizer,
    np_reduce,
    retry,
    same,
    same_array,
)
from sym.test_utils.inputs import (
    DummyIter,
    create_sparse_array,
    create_sparse_array_zd,
    default_context,
    default_dtype,
    list_gpus,
    rand_ndarray,
    rand_shape_2d,
    rand_shape_3d,
    rand_shape_nd,
    rand_sparse_ndarray,
    random_arrays,
    set_default_context,
)
from sym.test_utils.symbols import (
    check_numeric_gradient,
    check_symbolic_backward,
    check_symbolic_forward,
    simple_forward,
)

# Scripts count on `import *` to bring mx, np and os too, as MXNet's does.
__all__ = [
    "DummyIter",
    "almost_equal",
    "assert_allclose",
    "assert_almost_equal",
    "assert_almost_equal_ignore_nan",
    "assert_exception",
    "assign_each",
    "assign_each2",
    "check_numeric_gradient",
    "check_symbolic_backward",
    "check_symbolic_forward",
    "compare_ndarray_tuple",
    "compare_optimizer",
    "create_sparse_array",
    "create_sparse_array_zd",
    "default_context",
    "default_dtype",
    "list_gpus",
    "mx",
    "np",
    "np_reduce",
    "os",
    "rand_ndarray",
    "rand_shape_2d",
    "rand_shape_3d",
    "rand_shape_nd",
    "rand_sparse_ndarray",
    "random_arrays",
    "retry",
    "same",
    "same_array",
    "set_default_context",
    "simple_forward",
]
