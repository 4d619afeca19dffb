"""Compares arrays. Each function takes NDArrays, NumPy arrays and numbers."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nd import NDArray, array
from nd.metric.base import Values, on_host
from nd.ndarray import storage_of
from nd.optimizer import Optimizer
from opreg.core.inference import Shape
from opreg.storage import shares_memory
from sym.test_utils.inputs import rand_ndarray

Tolerance = float | None

# MXNet's rtol and atol. Integers must be equal.
_TOLERANCES = {
    "bfloat16": (1e-2, 1e-1),
    "float16": (1e-2, 1e-1),
    "float32": (1e-4, 1e-3),
    "float64": (1e-5, 1e-20),
}


def same(a: Any, b: Any) -> bool:
    """Whether two arrays have one shape and equal elements.

    Args:
        a, b: NDArrays, NumPy arrays or numbers.

    Example:
        >>> mx.test_utils.same(nd.ones(2), np.ones(2))
        True
    """
    return np.array_equal(on_host(a), on_host(b))


def same_array(array1: NDArray, array2: NDArray) -> bool:
    """Whether two arrays are equal because they share their memory.

    Args:
        array1, array2: NDArrays.

    Example:
        >>> x = nd.ones(2)
        >>> mx.test_utils.same_array(x, x.detach()), mx.test_utils.same_array(x, x.copy())
        (True, False)
    """
    return shares_memory(storage_of(array1), storage_of(array2)) and same(array1, array2)


def assert_almost_equal(
    a: Any,
    b: Any,
    rtol: Tolerance = None,
    atol: Tolerance = None,
    names: Sequence[str] = ("a", "b"),
    equal_nan: bool = False,
    use_broadcast: bool = True,
) -> None:
    """Raises AssertionError unless `abs(a - b) <= atol + rtol * abs(b)` throughout.

    Args:
        a, b: NDArrays, NumPy arrays or numbers.
        rtol, atol: The relative and the absolute tolerance. The defaults are MXNet's for the
            coarser dtype.
        names: What the message calls the two.
        equal_nan: Whether NaN equals NaN.
        use_broadcast: Whether they may broadcast, rather than have one shape.

    Example:
        >>> mx.test_utils.assert_almost_equal(nd.array([0.1]) * 3, np.array([0.3]))
    """
    a, b = on_host(a), on_host(b)
    usual = np.max([_TOLERANCES.get(each.dtype.name, (0, 0)) for each in (a, b)], axis=0)
    rtol, atol = usual[0] if rtol is None else rtol, usual[1] if atol is None else atol
    if use_broadcast:
        with contextlib.suppress(ValueError):
            a, b = np.broadcast_arrays(a, b)
    if a.shape != b.shape:
        raise AssertionError(f"{names[0]} has shape {a.shape}, but {names[1]} has {b.shape}")
    if rtol or atol:
        a, b = a.astype("float64"), b.astype("float64")
        np.testing.assert_allclose(a, b, rtol, atol, equal_nan, " against ".join(names))
    else:
        np.testing.assert_array_equal(a, b, " against ".join(names))


def assert_almost_equal_ignore_nan(
    a: Any, b: Any, rtol: Tolerance = None, atol: Tolerance = None, names: Sequence[str] = "ab"
) -> None:
    """assert_almost_equal for the places where neither is NaN.

    Args:
        a, b, rtol, atol, names: As for `assert_almost_equal`.

    Example:
        >>> mx.test_utils.assert_almost_equal_ignore_nan(nd.array([1, np.nan]), np.array([1, 2]))
    """
    a, b = np.broadcast_arrays(on_host(a), on_host(b))
    kept = ~(np.isnan(a) | np.isnan(b))
    assert_almost_equal(a[kept], b[kept], rtol, atol, names)


def assert_allclose(
    a: Any, b: Any, rtol: float = 1e-7, atol: float = 0, equal_nan: bool = True
) -> None:
    """assert_almost_equal with NumPy's defaults.

    Args:
        a, b, rtol, atol, equal_nan: As for `assert_almost_equal`.

    Example:
        >>> mx.test_utils.assert_allclose(nd.array([0.1]), np.array([0.1]))
    """
    assert_almost_equal(a, b, rtol, atol, equal_nan=equal_nan)


def almost_equal(
    a: Any, b: Any, rtol: Tolerance = None, atol: Tolerance = None, equal_nan: bool = False
) -> bool:
    """Whether two arrays are close; by default, within the tolerances of float64.

    Args:
        a, b, rtol, atol, equal_nan: As for `assert_almost_equal`.

    Example:
        >>> mx.test_utils.almost_equal(nd.array([1.001]), 1, rtol=0.01)
        True
    """
    usual = _TOLERANCES["float64"]
    rtol, atol = usual[0] if rtol is None else rtol, usual[1] if atol is None else atol
    return np.allclose(on_host(a), on_host(b), rtol, atol, equal_nan)


def assert_exception(
    f: Callable[..., object], exception_type: type[BaseException], *args: Any, **kwargs: Any
) -> None:
    """Raises AssertionError unless a call raises a certain exception.

    Args:
        f: The function to call.
        exception_type: The class of the exception.
        *args, **kwargs: The function's arguments.

    Example:
        >>> mx.test_utils.assert_exception(nd.zeros, mx.MXNetError, shape=(-1,))
    """
    try:
        f(*args, **kwargs)
    except exception_type:
        return
    raise AssertionError(f"the call did not raise {exception_type}")


def retry(n: int) -> Callable[[Callable[..., object]], Callable[..., None]]:
    """Makes a decorator for a random test, which then passes if any of several runs does.

    Args:
        n: The number of runs, at most.

    Example:
        >>> @mx.test_utils.retry(3)
        ... def test_the_mean_is_near_zero():
        ...     assert abs(float(nd.random.normal(shape=10_000).mean())) < 0.05
        >>> test_the_mean_is_near_zero()
    """

    def decorate(test: Callable[..., object]) -> Callable[..., None]:
        @functools.wraps(test)
        def repeated(*args: object, **keywords: object) -> None:
            for _ in range(n - 1):
                with contextlib.suppress(AssertionError):
                    test(*args, **keywords)
                    return
            test(*args, **keywords)

        return repeated

    return decorate


def assign_each(the_input: Any, function: Callable[[Any], float] | None) -> Values:
    """A float64 NumPy array of a function's value at each element.

    Args:
        the_input: An array.
        function: A function of one number. None gives a copy of the array.

    Example:
        >>> mx.test_utils.assign_each(nd.array([-1, 2]), abs)
        array([1., 2.])
    """
    values = on_host(the_input)
    return np.array(np.vectorize(function, "d")(values) if function else values)


def assign_each2(input1: Any, input2: Any, function: Callable[[Any, Any], float] | None) -> Values:
    """As assign_each, for a function of two arrays' elements.

    Args:
        input1, input2: Two arrays.
        function: A function of two numbers. None gives a copy of the first array.

    Example:
        >>> mx.test_utils.assign_each2(nd.array([1, 5]), nd.array([3, 4]), max)
        array([3., 5.])
    """
    first, second = on_host(input1), on_host(input2)
    return np.array(np.vectorize(function, "d")(first, second) if function else first)


def np_reduce(
    dat: Values,
    axis: int | Sequence[int] | None,
    keepdims: bool,
    numpy_reduce_func: Callable[..., Values],
) -> Values:
    """Reduces a NumPy array along one axis at a time, from the last.

    Args:
        dat: The array.
        axis: An axis, a sequence of axes, or None for all.
        keepdims: Whether those axes stay, with a size of 1.
        numpy_reduce_func: A function such as `np.sum`.

    Example:
        >>> mx.test_utils.np_reduce(np.ones((2, 3, 4)), (0, 2), False, np.sum)
        array([8., 8., 8.])
    """
    axes = range(dat.ndim) if axis is None else normalize_axis_tuple(axis, dat.ndim)
    for each in sorted(axes, reverse=True):
        dat = numpy_reduce_func(dat, axis=each, keepdims=keepdims)
    return dat


def compare_ndarray_tuple(t1: Any, t2: Any, rtol: Tolerance = None, atol: Tolerance = None) -> None:
    """assert_almost_equal for nested tuples of arrays. None matches anything.

    Args:
        t1, t2: Arrays, or nested tuples of them.
        rtol, atol: As for `assert_almost_equal`.

    Example:
        >>> mx.test_utils.compare_ndarray_tuple((nd.ones(2), None), (np.ones(2), np.zeros(3)))
    """
    if t1 is None or t2 is None:
        return
    if isinstance(t1, tuple | list):
        for pair in zip(t1, t2, strict=False):
            compare_ndarray_tuple(*pair, rtol=rtol, atol=atol)
    else:
        assert_almost_equal(t1, t2, rtol, atol)


def compare_optimizer(
    opt1: Optimizer,
    opt2: Optimizer,
    shape: Shape | list[Shape],
    dtype: Any,
    w_stype: str = "default",
    g_stype: str = "default",
    rtol: float = 1e-4,
    atol: float = 1e-5,
    compare_states: bool = True,
    ntensors: int = 1,
) -> None:
    """Asserts that two optimizers take the same step, on random arrays.

    Args:
        opt1, opt2: Two of `mx.optimizer`. The first gets dense arrays.
        shape: The weight's shape, or a list of shapes, whose weights `opt2` takes in one call.
        dtype: The element type.
        w_stype, g_stype: The storage types of the weight and the gradient that `opt2` gets.
        rtol, atol: The relative and the absolute tolerance.
        compare_states: Whether the states must agree too.
        ntensors: How many shapes of the list to use.

    Example:
        >>> first, second = mx.optimizer.SGD(), mx.optimizer.SGD()
        >>> mx.test_utils.compare_optimizer(first, second, (3, 4), "float32", g_stype="row_sparse")
    """

    def drawn(size: Shape, stype: str, density: float | None) -> NDArray:
        if stype == "default":
            return array(np.random.rand(*size), dtype=dtype)
        return rand_ndarray(size, stype, density, dtype)

    shapes = shape[:ntensors] if isinstance(shape, list) else [shape]
    indices, expected = list(range(len(shapes))), []
    weights = [drawn(each, w_stype, 1) for each in shapes]
    grads = [drawn(each, g_stype, None) for each in shapes]
    for index in indices:
        weight, grad = (each[index].tostype("default") for each in (weights, grads))
        state = opt1.create_state_multi_precision(index, weight)
        opt1.update_multi_precision(index, weight, grad, state)
        expected.append((weight, state if compare_states else None))
    states = [*map(opt2.create_state_multi_precision, indices, weights)]
    columns: Any = indices, weights, grads, states
    opt2.update_multi_precision(*(each if isinstance(shape, list) else each[0] for each in columns))
    compare_ndarray_tuple(expected, list(zip(weights, states, strict=True)), rtol, atol)
