"""Matrix products in rules, against the same formulas in NumPy."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nd
from nd.runtime.invoke import function_of
from opreg import OpregError, Static, Tensor
from opreg import kernel as k
from opreg.kernel.backends import cpu_backend
from opreg.rules.update import update_rule
from opreg.testing import check_op
from tests.nd.optim.fronts import ARRAYS, DROP_IN, normal, params_of, train
from tests.opreg.rules.test_stages import call
from tests.opreg.rules.whole import products, products_in_numpy, stacked_products


def run(rule, *arrays, dtype="float32", **keywords):
    arrays = [a if isinstance(a, nd.NDArray) else nd.array(a, dtype=dtype) for a in arrays]
    return [a.asnumpy() for a in (function_of(rule.op)(*arrays, **keywords), *arrays[2:])]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (4, 4), (19, 37), (6, 2, 5)])
def test_every_kind_of_product(shape, dtype):
    arrays = [normal(at, *shape) for at in range(3)]
    expected = products_in_numpy(*(each.reshape(shape[0], -1) for each in arrays), 0.5)
    room = 100 * np.finfo(dtype).eps
    for found, wanted in zip(run(products, *arrays, dtype=dtype, lr=0.5), expected, strict=True):
        assert_allclose(found.reshape(wanted.shape), wanted, 0, room * abs(wanted).max())


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_matrices(shape):
    assert run(products, *[np.zeros(shape)] * 3, lr=0.5)[0].shape == shape


def test_a_stack_multiplies_each_matrix():
    weight, grad = normal(0, 2, 3, 4, 5), normal(1, 2, 3, 4, 5)
    gram = grad.swapaxes(-1, -2) @ grad
    assert_allclose(run(stacked_products, weight, grad)[0], weight @ gram / gram.mean(), 1e-4, 1e-4)


def test_the_numpy_back_end_and_graphs():
    arrays = [normal(at, 5, 3) for at in range(3)]
    with cpu_backend("numpy"):
        found = call(products.op, *(nd.array(a, dtype="float64") for a in arrays), lr=0.5)
    assert_allclose(found.asnumpy(), products_in_numpy(*arrays, 0.5)[0])


def test_check_op_passes_them():
    check_op(products, lr=0.5)


@pytest.mark.parametrize("lazy", [True, False])
def test_a_sparse_gradient(lazy):
    """A lazy update takes the listed rows as the whole matrix."""
    weight, grad, state = (normal(at, 6, 4) for at in range(3))
    sparse = nd.sparse.row_sparse_array((grad[[1, 4]], [1, 4]), shape=(6, 4), dtype="float32")
    found = run(products, weight, sparse, state, lr=0.5, lazy_update=lazy)
    rows = [1, 4] if lazy else slice(None)
    weight[rows], state[rows] = products_in_numpy(
        weight[rows], sparse.asnumpy()[rows], state[rows], 0.5
    )
    assert_allclose(found, [weight, state], 1e-4, 1e-4)


@pytest.mark.parametrize("front", [ARRAYS, DROP_IN], ids=["arrays", "drop-in"])
def test_parameters_share_scratch_but_not_values(front):
    """One product is read on both sides of a sum over all parameters."""

    @update_rule()
    def rule(weight: Tensor, grad: Tensor) -> Tensor:
        step = grad @ (grad.T @ grad)
        return weight - (weight @ step.T) @ grad / k.global_sum(step * step)

    shapes = [(5, 3), (5, 3), (3, 4)]
    params = [front.param(normal(at, *shape)) for at, shape in enumerate(shapes)]
    optimizer, expected = front.optim.from_rule(rule)(params), list(map(front.read, params))
    for step in range(3):
        grads = [normal([step, at, 1], *shape) for at, shape in enumerate(shapes)]
        total = sum(((g @ g.T @ g) ** 2).sum() for g in grads)
        pairs = zip(expected, grads, strict=True)
        expected = [w - w @ (g @ g.T @ g).T @ g / total for w, g in pairs]
    found = train(front, optimizer, range(3))
    assert_allclose(found, np.concatenate([each.ravel() for each in expected]), 1e-4, 1e-5)


def test_scratch_does_not_grow_with_the_number_of_parameters_or_products():
    optimizer = nd.optim.Muon([nd.ones((128, 256)) for _ in range(20)], ns_steps=10)
    for param in params_of(optimizer):
        param.grad = nd.ones(param.shape)
    nd.optim.Muon(params_of(optimizer)[:1], ns_steps=10).step()  # It compiles the kernels.
    tracemalloc.start()
    optimizer.step()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    states = 20 * 128 * 256 * 4
    assert states < held < 1.5 * states


def test_a_product_of_narrow_factors_is_rounded_once():
    @update_rule()
    def rule(weight: Tensor, grad: Tensor, *, beta: Static[float]) -> Tensor:
        w, g = weight.astype("bfloat16"), grad.astype("bfloat16")
        return k.addmm(w, g @ g.T, w, beta=beta)

    def rounded(x):
        return x.astype("float32").astype(ml_dtypes.bfloat16).astype("float64")

    weight, grad = normal(0, 3, 4), normal(1, 3, 4)
    w, g = rounded(weight), rounded(grad)
    for beta in (3, 0.25):
        (found,) = run(rule, weight, grad, beta=beta)
        assert_array_equal(found, rounded(beta * w + rounded(g @ g.T) @ w))


def test_any_value_can_be_rounded():
    @update_rule()
    def rule(weight: Tensor, grad: Tensor, *, lr: float) -> Tensor:
        parts = lr, k.row_sum(grad), k.column_sum(grad), k.tensor_sum(grad)
        return sum(each.astype("float16") for each in parts)

    grad = normal(0, 3, 4)
    parts = np.array(0.1), grad.sum(1, keepdims=True), grad.sum(0), grad.sum()
    expected = sum(each.astype("float16").astype("float64") for each in parts)
    assert_allclose(run(rule, grad, grad, lr=0.1)[0], expected, 1e-6)


@pytest.mark.parametrize(
    ("formula", "shape", "message"),
    [
        (lambda g: g @ g, (3, 3), r"\(rows, columns\) by a matrix of \(rows, columns\).*x @ y.T"),
        (lambda g: g + g.T, (3, 3), r"combine a matrix of \(rows, columns\) with .*\(columns, r"),
        (lambda g: g @ g.T, (3, 3), r"output holds .*, not a matrix of \(rows, rows\)"),
        (lambda g: g @ g.T @ g, (3,), "if weight.ndim < 2"),
        (lambda g: k.row_sum(g.T @ g), (3, 3), "row_sum needs the weight's shape"),
        (lambda g: k.row_sum(g).T, (3, 3), ".T needs a matrix, not a value for each row"),
        (lambda g: k.addmm(g, g, g.T), (3, 3), "addmm cannot add"),
        (lambda g: g.astype("int32"), (3, 3), "use trunc"),
    ],
)
def test_what_does_not_fit_is_refused(formula, shape, message):
    rule = update_rule()(lambda weight, grad: formula(grad))
    with pytest.raises(OpregError, match=message):
        run(rule, np.ones(shape), np.ones(shape))
