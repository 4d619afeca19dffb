"""Traced rules as compiled code: tails, threads, 16-bit floats and mathematical functions."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import nd
import opreg
from opreg import Rate, RowState, State, Tensor, kernel, update_op

FLOATS = ["float32", "float64", "float16", ml_dtypes.bfloat16]
_numbers = itertools.count()


def declared(rule, **options):
    """The rule's function in nd, under a name of its own."""
    name = f"user_kernel_{next(_numbers)}"
    update_op(name=name, **options)(rule)
    return getattr(nd, name)


@pytest.fixture
def threads():
    before = opreg.get_num_threads()
    yield opreg.set_num_threads
    opreg.set_num_threads(before)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_element_is_updated_once_and_no_other(dtype, threads):
    threads(3)
    for size in [*range(35), 2**14 + 1, 2**16 - 1, 2**16, 2**16 + 1, 3 * 2**15 + 17]:
        memory = np.full(size + 2, 4, dtype)
        nd.signsgd_update(memory[1:-1], np.ones(size, dtype), lr=1, out=memory[1:-1])
        assert_array_equal(memory.astype("float32"), [4, *[3] * size, 4])


@pytest.mark.parametrize("count", [1, 2, 5, 40])
def test_threads_update_each_element_of_many_weights_once(count, threads):
    """Their shares begin and end within weights, and between empty ones."""
    threads(count)
    sizes = [0, 1, 700_001, 0, 0, *[1000] * 50, 2**14 + 1, 2**20, 3, 0]
    weights = [nd.zeros(size) for size in sizes]
    for weight in weights:
        weight.grad = nd.ones(weight.shape)
    optimizer = nd.optim.SGD(weights, lr=1)
    for step in (1, 2, 3):  # Every other one goes backwards.
        optimizer.step()
        assert all((weight.asnumpy() == -step).all() for weight in weights)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_listed_row_is_updated_once_at_any_width(dtype, threads):
    threads(3)
    for count, width in [*((3, width) for width in range(37)), (5000, 21)]:
        table = nd.array(np.full((2 * count, width), 4), dtype=dtype)
        parts = (np.ones((count, width), dtype), np.arange(count) * 2)
        nd.signsgd_update(
            table, nd.sparse.row_sparse_array(parts, shape=table.shape), lr=1, out=table
        )
        result = table.asnumpy().astype("float32")
        assert (result[::2] == 3).all() and (result[1::2] == 4).all()


@pytest.mark.parametrize(("width", "dtype"), [(7, "float64"), (64, "float32"), (213, "float16")])
def test_many_listed_rows_get_the_very_numbers_that_a_few_do(width, dtype):
    """Only the many get code that is unrolled for their width."""
    count, random = 20_000 // width, np.random.default_rng(0)
    values, heads = (random.standard_normal((count, width)).astype(dtype) for _ in range(2))
    results = []
    for parts in (1, 4):
        table = nd.Table.from_array(values, sparse=True)
        optimizer, pooled = nd.optim.RowWiseAdagrad([table], weight_decay=0.1), []
        for rows in np.array_split(np.arange(count), parts):
            with nd.autograd.record():
                pooled.append(table.pool(rows.repeat(3), np.arange(len(rows)) * 3, mode="mean"))
            pooled[-1].backward(nd.array(heads[rows], dtype=dtype))
            optimizer.step()
        results.append(np.concatenate([each.asnumpy() for each in (table, *pooled)]))
    assert_array_equal(*results)
    assert (results[0][:count] != values).any(axis=1).all()


def test_results_do_not_depend_on_the_thread_count(threads):
    values, results = np.random.default_rng(0).uniform(0.1, 2, (4, 300_001)), []
    for count in (1, 2, 7):
        threads(count)
        results.append(nd.adam_update(*map(nd.array, values), lr=0.1).asnumpy())
    assert_array_equal(results[0], results[1])
    assert_array_equal(results[0], results[2])


@pytest.mark.parametrize("dtype", FLOATS[2:])
@pytest.mark.parametrize("factor", [1, 1.5, 1 / 3, 2**-9, 1000])
def test_every_16_bit_value_converts_and_rounds_as_numpy_does(dtype, factor):
    def scaled(weight: Tensor, *, factor: float):
        return weight * factor

    values = np.arange(2**16, dtype="uint16").view(dtype)
    with np.errstate(all="ignore"):
        expected = (values.astype("float32") * np.float32(factor)).astype(dtype)
        found = declared(scaled)(nd.array(values, dtype=dtype), factor=factor).asnumpy()
        assert_array_equal(found.astype("float32"), expected.astype("float32"))


def test_float16_overflows_to_infinity():
    weight = nd.array([1, 60_000], dtype="float16")
    nd.sgd_update(weight, nd.array([-0.5, -10_000], dtype="float16"), lr=1, out=weight)
    assert weight.asnumpy().tolist() == [1.5, np.inf]


NAMES = "abs sqrt cbrt floor ceil trunc exp expm1 log log1p sin cos tan sinh cosh tanh arcsin"
NAMES += " arccos arctan arcsinh arccosh arctanh erf square isnan isfinite"


@pytest.mark.parametrize("name", NAMES.split())
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_functions_match_numpy_in_float64(name, dtype):
    sizes = np.concatenate([np.geomspace(1e-44, 1e38, 2000), np.linspace(0, 110, 5001)])
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]]).astype(dtype)
    found = declared(lambda weight: getattr(kernel, name)(weight))(nd.array(x, dtype=dtype))
    with np.errstate(all="ignore"):
        expected = getattr(np, name, scipy.special.erf)(x.astype("float64")).astype(dtype)
    limits = np.finfo(dtype)
    assert_allclose(
        found.asnumpy(), expected, rtol=4 * limits.eps, atol=2 * limits.smallest_subnormal
    )


def test_operators_and_truths():
    def mixture(weight: Tensor, grad: Tensor):
        chosen = kernel.where((weight > 0) & ~(grad >= 1) | (weight == -2), weight % grad, 2**grad)
        return (
            chosen
            + (weight != grad) * kernel.maximum(weight, grad)
            - kernel.minimum(weight, 0) ** 2
        )

    x, y = np.meshgrid(np.arange(-3, 3, 0.5), [-1.25, 0.75, 1, 2])
    chosen = np.where((x > 0) & ~(y >= 1) | (x == -2), x % y, 2**y)
    expected = chosen + (x != y) * np.maximum(x, y) - np.minimum(x, 0) ** 2
    assert_allclose(declared(mixture)(nd.array(x), nd.array(y)).asnumpy(), expected, rtol=1e-6)


def test_states_can_swap():
    def swap(weight: Tensor, grad: Tensor, first: State, second: State):
        first[...], second[...] = second[...], first[...]
        return weight

    first, second = nd.ones(20), nd.zeros(20)
    declared(swap)(nd.ones(20), nd.ones(20), first, second)
    assert (first.asnumpy() == 0).all() and (second.asnumpy() == 1).all()


@pytest.mark.parametrize("width", [1, 5, 16, 37])
@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_a_state_per_row(width, stype):
    def row_wise(weight: Tensor, grad: Tensor, history: RowState, *, lr: Rate):
        history += kernel.row_mean(kernel.square(grad - kernel.row_mean(grad)))
        return weight - lr * grad / kernel.sqrt(history)

    grad = np.random.default_rng(0).normal(size=(6, width))
    grad[2] = 0
    weight, history = nd.zeros(grad.shape), nd.ones(6)
    declared(row_wise, lazy_rows=True)(
        weight, nd.array(grad).tostype(stype), history, lr=1, out=weight
    )
    assert_allclose(history.asnumpy(), 1 + grad.var(axis=1), rtol=1e-5)
    assert_allclose(weight.asnumpy(), -grad / np.sqrt(1 + grad.var(axis=1))[:, None], rtol=1e-5)


def test_rules_that_differ_in_a_captured_value_get_their_own_kernels():
    def factory(factor):
        return declared(lambda weight: weight * factor)

    results = [factory(factor)(nd.ones(1)).asscalar() for factor in (2, 3, 0.0, -0.0)]
    assert list(map(str, results)) == ["2.0", "3.0", "0.0", "-0.0"]


def test_a_changing_number_traces_nothing_anew():
    traces = []

    def counted(weight: Tensor, *, lr: float, t: int):
        traces.append(1)
        return weight + lr * t

    update = declared(counted)
    update(nd.zeros(1), lr=0, t=0)
    traces.clear()
    assert [update(nd.zeros(1), lr=k / 4, t=k).asscalar() for k in (1, 2, 4)] == [0.25, 1, 4]
    assert not traces


def test_a_decaying_state_reaches_zero_rather_than_staying_subnormal():
    weight, grad, mom = nd.ones(20), nd.zeros(20), nd.full(20, 1e-37)
    for _ in range(30):
        nd.signum_update(weight, grad, mom, lr=0, momentum=0.9, out=weight)
    assert not mom.asnumpy().any()


def branches(weight: Tensor, *, lr: float):
    return weight if lr > 0 else -weight


def writes_an_input(weight: Tensor, *, lr: float):
    weight[...] = lr


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (branches, "where"),
        (writes_an_input, "annotated as State"),
        (lambda weight, *, lr=1.0: np.sqrt(weight), "use opreg.kernel.sqrt"),
        (lambda weight, *, lr=1.0: weight[0], r"the only index is \[...\]"),
        (lambda weight, *, lr=1.0: None, "must return"),
    ],
)
def test_what_cannot_be_traced_is_explained(rule, message):
    with pytest.raises(opreg.OpregError, match=message):
        declared(rule)(nd.ones(1), lr=1)


def test_every_element_of_an_array_beyond_the_caches_is_updated_once():
    grad = np.arange(2**23 + 21, dtype="float32")
    weight = nd.zeros(grad.shape)
    nd.sgd_update(weight, grad, lr=1, out=weight)
    assert_array_equal(weight.asnumpy(), -grad)
