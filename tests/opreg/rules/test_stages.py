"""Rules that see whole tensors, against the same formulas in NumPy."""

from typing import Annotated

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nd
import opreg
import sym
from nd.runtime.invoke import function_of
from opreg import ColumnState, GlobalState, Initial, Rate, RowState, State, Tensor, TensorState
from opreg import kernel as k
from opreg.kernel.backends import cpu_backend
from opreg.kernel.llvm import scattering
from opreg.rules.update import update_rule
from tests.nd.optim.fronts import ARRAYS, DROP_IN, normal
from tests.opreg.rules.whole import SHAPES, STATES, everything, everything_in_numpy, stack

BACKENDS = pytest.mark.parametrize("backend", ["llvm", "numpy"])
FRONTS = pytest.mark.parametrize("front", [ARRAYS, DROP_IN], ids=["arrays", "drop-in"])


def call(op, *arrays, **keywords):
    """A graph's plans are made at binding, so they have the back end of the block."""
    names = [f"x{at}" for at in range(len(arrays))]
    graph = sym.symbol.compose(op, "op", list(map(sym.var, names)), keywords)
    return graph.bind(opreg.cpu(), dict(zip(names, arrays, strict=True))).forward()[0]


@BACKENDS
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_reduction_and_state(shape, sparse, backend, monkeypatch):
    monkeypatch.setattr(scattering, "PIECE_BYTES", 256)
    values = [normal(0, *shape), normal(1, *shape), *(normal(2, *s) for s in STATES(shape))]
    values[1][1::3] = 0
    arrays = [nd.array(each) for each in values]
    arrays[1] = arrays[1].tostype("row_sparse" if sparse else "default")
    with cpu_backend(backend):
        found = call(everything.op, *arrays, lr=0.1, lazy_update=False)
    expected = everything_in_numpy(*values, lr=0.1)
    for ours, theirs in zip([found, *arrays[2:]], expected, strict=True):
        assert_allclose(ours.asnumpy().ravel(), np.ravel(theirs), rtol=2e-4, atol=2e-4)


@BACKENDS
def test_a_lazy_rule_takes_the_listed_rows_for_the_whole_parameter(backend):
    shape, rows = (50, 6), np.arange(3, 50, 2)
    weight, row, *others = normal(0, *shape), *(normal(2, *s) for s in STATES(shape))
    arrays = [nd.array(each) for each in (weight, row, *others)]
    grad = normal(1, len(rows), 6)
    with cpu_backend(backend):
        sparse = nd.sparse.row_sparse_array((grad, rows), shape=shape, dtype="float32")
        found = call(everything.op, arrays[0], sparse, *arrays[1:], lr=0.1)
    weight[rows], row[rows], *others = everything_in_numpy(
        weight[rows], grad, row[rows], *others, 0.1
    )
    for ours, theirs in zip([found, *arrays[1:]], [weight, row, *others], strict=True):
        assert_allclose(ours.asnumpy().ravel(), np.ravel(theirs), rtol=1e-4, atol=1e-4)


@BACKENDS
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("shape", [(4, 5), (3, 4, 5), (2, 3, 2, 21)])
def test_a_stack_has_rows_and_columns_for_each_matrix(shape, sparse, backend, monkeypatch):
    monkeypatch.setattr(scattering, "PIECE_BYTES", 32)
    weight, grad = normal(0, *shape), normal(1, *shape)
    rows, columns = grad.mean(-1, keepdims=True), grad.mean(-2, keepdims=True)
    states = nd.zeros(rows.shape), nd.zeros(columns.shape)
    given = nd.array(grad).tostype("row_sparse" if sparse else "default")
    with cpu_backend(backend):
        found = call(stack.op, nd.array(weight), given, *states)
    expected = weight - rows * columns + rows.sum(-2, keepdims=True) + columns.sum()
    for ours, theirs in zip([found, *states], [expected, rows, columns], strict=True):
        assert_allclose(ours.asnumpy(), theirs, rtol=1e-4, atol=1e-5)


@update_rule()
def _peak_update(weight: Tensor, grad: Tensor) -> Tensor:
    return weight + k.tensor_max(grad) + 0 * k.tensor_sum(weight)


@BACKENDS
@pytest.mark.parametrize("size", [1, 17, 4096, 4097, 70_001])
@pytest.mark.parametrize("special", [7.0, np.nan])
def test_a_flat_reduction_reaches_the_last_element(size, special, backend):
    grad = np.full(size, -3.0)
    grad[-1] = special
    with cpu_backend(backend):
        found = call(_peak_update.op, nd.zeros(size), nd.array(grad))
    assert_allclose(found.asnumpy(), special)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_an_empty_parameter_sums_to_zero(shape):
    states = [nd.ones(each) for each in STATES(shape)]
    function_of(everything.op)(nd.zeros(shape), nd.zeros(shape), *states, lr=0.1)
    assert [each.asscalar() for each in states[2:]] == [0.5, 0.5]


@update_rule(lazy_rows=True)
def _shared_update(
    weight: Tensor,
    grad: Tensor,
    total: GlobalState,
    start: Annotated[State, Initial("weight")],
    extra: State | None,
    *,
    lr: Rate,
) -> Tensor:
    total += k.global_sum(grad * grad) / k.global_sum(weight.size)
    start[...] = start
    if extra is not None:
        extra += 1
    return weight - lr * grad / k.sqrt(total) + (start - weight) / k.global_sum(total)


@FRONTS
@pytest.mark.parametrize("limit", [None, 0.5])
def test_a_global_sum_spans_groups_and_kinds_of_gradient(front, limit):
    weights = [normal(0, 5, 3), normal(1, 4), normal(2, 6, 2)]
    params, starts, total = list(map(front.param, weights)), [w.copy() for w in weights], 0
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.2}]
    optimizer = front.optim.from_rule(_shared_update)(groups, lr=0.1, max_grad_norm=limit)
    for step in range(3):
        grads = [normal([step, at], *weight.shape) for at, weight in enumerate(weights)]
        for at, (param, grad) in enumerate(zip(params, grads, strict=True)):
            front.give(param, grad, range(6) if at == 2 else None)
        optimizer.step()
        norm = np.sqrt(sum((grad**2).sum() for grad in grads))
        grads = [grad * min(1, (limit or np.inf) / norm) for grad in grads]
        total += sum((grad**2).sum() for grad in grads) / 31
        for weight, grad, start, lr in zip(weights, grads, starts, (0.1, 0.1, 0.2), strict=True):
            weight += (start - weight) / (3 * total) - lr * grad / np.sqrt(total)
    for param, weight in zip(params, weights, strict=True):
        assert_allclose(front.read(param), weight, rtol=1e-3, atol=1e-4)
        assert_allclose(front.read(optimizer.state[param]["total"]), total, rtol=1e-5)
        assert set(optimizer.state[param]) == {"step", "total", "start"}


@FRONTS
def test_a_state_of_every_layout_resumes(front):
    def run(optimizer, steps):
        for step in steps:
            for at, param in enumerate(optimizer.param_groups[0]["params"]):
                front.give(param, normal([step, at], *param.shape))
            optimizer.step()
        return [front.read(param).tolist() for param in optimizer.param_groups[0]["params"]]

    make = front.optim.from_rule(everything)
    first = make([front.param(normal(0, *shape)) for shape in [(5, 3, 2), (4,), ()]], lr=0.1)
    second = make(list(map(front.param, run(first, range(2)))), lr=0.1)
    second.load_state_dict(first.state_dict())
    assert run(second, range(2, 4)) == run(first, range(2, 4))


def test_an_optional_state_is_there_if_it_is_given(monkeypatch):
    monkeypatch.setattr(opreg.core.registry, "_ops", dict(opreg.core.registry._ops))
    opreg.register(_shared_update.op)

    def inputs():
        return nd.ones(2), nd.ones(2), nd.ones(1), nd.ones(2)

    extra, plain = nd.zeros(2), nd._shared_update(*inputs(), lr=1).asnumpy()
    for more, named in [([None], {}), ([extra], {}), ([], {"extra": extra})]:
        assert_allclose(nd._shared_update(*inputs(), *more, lr=1, **named).asnumpy(), plain)
    assert extra.asnumpy().tolist() == [2, 2]
    for named, states in [({}, []), ({"extra": sym.var("e")}, ["e"])]:
        graph = sym.load_json(sym._shared_update(lr=1, name="u", **named).tojson())
        assert graph.list_auxiliary_states() == ["u_total", "u_start", *states]
    weight = nd.ones(2)
    weight.grad = nd.ones(2)
    optimizer = nd.optim.from_rule(_shared_update, states={"extra": 4})([weight], lr=1)
    optimizer.step()
    assert optimizer.state[weight]["extra"].asnumpy().tolist() == [5, 5]


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        (RowState, "row_mean"),
        (ColumnState, "column_mean"),
        (TensorState, "norm"),
        (GlobalState, "global_sum"),
    ],
)
def test_a_state_refuses_a_value_with_more_axes(kind, advice):
    @update_rule()
    def _wrong_update(weight: Tensor, grad: Tensor, state: kind) -> Tensor:
        state[...] = k.norm(grad) if kind is GlobalState else grad
        return weight

    state = nd.zeros(1 if kind in (TensorState, GlobalState) else 2)
    with pytest.raises(opreg.OpregError, match=f"state holds one value.*{advice}"):
        function_of(_wrong_update.op)(nd.ones((2, 2)), nd.ones((2, 2)), state)


def test_reductions_do_not_depend_on_the_thread_count():
    results, before, shape = [], opreg.get_num_threads(), (700, 301)
    try:
        for count in (1, 3):
            opreg.set_num_threads(count)
            arrays = [nd.array(normal(0, *each)) for each in (shape, shape, *STATES(shape))]
            results.append(function_of(everything.op)(*arrays, lr=0.1).asnumpy())
    finally:
        opreg.set_num_threads(before)
    assert (results[0] == results[1]).all()


@pytest.mark.parametrize("rule", [everything, stack, _shared_update])
def test_check_op_takes_such_rules(rule):
    opreg.testing.check_op(rule, **({} if rule is stack else {"lr": 0.1}))


def test_lamb_serves_from_rule_with_the_common_options():
    for stype in ("default", "row_sparse"):
        weight = nd.ones((2, 2))
        weight.grad = nd.ones((2, 2)).tostype(stype)
        options = {"maximize": True, "max_grad_norm": 1, "skip_nonfinite": True}
        nd.optim.from_rule("lamb_update")([weight], lr=0.1, wd=0.0, **options).step()
        assert_allclose(weight.asnumpy(), 1.1, 1e-5)


@update_rule(lazy_rows=True)
def _anchored_update(
    weight: Tensor,
    grad: Tensor,
    average: Annotated[State, Initial("weight")],
    seen: Annotated[RowState, Initial(3)],
) -> Tensor:
    seen += k.row_sum(grad * grad)
    average += (weight - grad - average) / seen
    return weight - grad + average / seen


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("stype", ["row_sparse", "default"])
def test_a_row_that_a_sparse_state_lacks_starts_from_its_first_value(stype, lazy, recwarn):
    first, update = nd.array(normal(0, 6, 3)), function_of(_anchored_update.op)
    dense = first.copy(), first.copy(), nd.full(6, 3)
    sparse = first.tostype(stype), *(nd.sparse.zeros("row_sparse", s) for s in [(6, 3), (6,)])
    for step, rows in enumerate([[4], [1, 4], [0, 1, 5], [2, 3]]):
        grad = nd.sparse.row_sparse_array((normal(step, len(rows), 3), rows), (6, 3), dtype="f4")
        update(dense[0], grad, *dense[1:], out=dense[0], lazy_update=lazy and stype != "default")
        update(sparse[0], grad, *sparse[1:], out=sparse[0], lazy_update=lazy)
    for found, expected in zip(sparse, dense, strict=True):
        assert_allclose(found.asnumpy(), expected.asnumpy(), rtol=1e-6)
    with pytest.raises(opreg.OpregError, match="average does not start at zero"):
        update(first, first, *sparse[1:])
