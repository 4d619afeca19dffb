"""The common helpers of MXNet's `mx.test_utils`, so that tests written for MXNet run."""

from sym.test_utils.comparing import (
    almost_equal,
    assert_allclose,
    assert_almost_equal,
    assert_exception,
    compare_ndarray_tuple,
    compare_optimizer,
    same,
    same_array,
)
from sym.test_utils.inputs import (
    DummyIter,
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

__all__ = [
    "DummyIter",
    "almost_equal",
    "assert_allclose",
    "assert_almost_equal",
    "assert_exception",
    "check_numeric_gradient",
    "check_symbolic_backward",
    "check_symbolic_forward",
    "compare_ndarray_tuple",
    "compare_optimizer",
    "default_context",
    "default_dtype",
    "list_gpus",
    "rand_ndarray",
    "rand_shape_2d",
    "rand_shape_3d",
    "rand_shape_nd",
    "rand_sparse_ndarray",
    "random_arrays",
    "same",
    "same_array",
    "set_default_context",
    "simple_forward",
]
