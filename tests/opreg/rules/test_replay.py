"""Rows that replay the steps they have missed get the bits of steps on every row."""

import re

import numpy as np
import pytest

from operators.optimizers.adafactor import adafactor
from operators.optimizers.lamb import lamb
from operators.optimizers.muon import muon
from opreg import OpregError, Tensor
from opreg.kernel import global_sum, norm, tensor_max, tensor_mean
from opreg.kernel.backends import cpu_backend
from opreg.rules.recipes import Recipe
from opreg.rules.replay import Replay, idle_step_of
from opreg.rules.update import update_rule
from opreg.runtime.dispatch import plan_for
from opreg.runtime.packing import packed
from opreg.storage import Dense
from tests.opreg.rules.replaying import RECIPES, Pair, Table, same_bits


@pytest.fixture(params=["llvm", "numpy"])
def backend(request):
    with cpu_backend(request.param):
        yield


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_rule(recipe, backend):
    pair = Pair(recipe, (50, 21))
    pair.train(range(1, 23))
    pair.check()


@pytest.mark.parametrize(
    "shape", [(9000,), (9000, 1), (3000, 10), (700, 3, 4), (300, 256), (9, 20000)]
)
def test_each_width(shape):
    pair = Pair("adam", shape)
    pair.train(range(1, 12), listed=shape[0] // 8)
    pair.check()


@pytest.mark.parametrize("width", [5, 64, 70])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float64"},
        {"dtype": "float16", "master": True},
        {"dtype": "bfloat16"},
        {"states": "bfloat16"},
        {"states": "int8"},
        {"max_grad_norm": 0.5, "maximize": True, "skip_nonfinite": True},
    ],
    ids=str,
)
def test_each_variant(options, width, backend):
    pair = Pair("adam", (90, width), **options)
    pair.train(range(1, 11))
    pair.check()


def test_rows_that_decay_into_subnormals():
    pair = Pair("adam", (40, 16), capacity=128)
    for table in (pair.dense, pair.lazy):
        table.arrays[0].array[...] *= np.geomspace(1e-42, 1e-15, 16).astype("float32")
    pair.train(range(1, 150), listed=0)
    pair.check()


def test_no_row_falls_further_behind_than_the_history_reaches_while_a_table_grows():
    pair = Pair("signum", (5000, 1))
    replay, none, count = pair.replay, Dense(np.zeros(0, "int64")), 0
    for step in range(70):
        grown = min(5000, count + 1 + count // 8)
        replay.marks.array[count:grown], count = step, grown
        replay.stepped(none, count)
        assert step + 1 - replay.marks.array[:count].min() < pair.history.capacity


def test_a_step_that_is_noted_and_then_skipped_leaves_no_trace():
    pair = Pair("nadam", (50, 4))
    for step in range(1, 20):
        plan, params, inputs = pair.lazy.call(900, pair.lazy.gradient(0), lazy=True)
        pair.history.note(idle_step_of(plan), params, inputs)
        pair.replay.catch_up(range(step, step + 2))
        pair.train([step])
    pair.check()


def test_a_step_with_another_kernel_cannot_join_a_history():
    history = Pair("adam", (50, 4)).history
    for recipe, shape, joins in (
        ("adam", (70, 4), True),
        ("adam", (50, 5), False),
        ("lion", (50, 4), False),
    ):
        table = Table(recipe, shape)
        plan, params, inputs = table.call(5, table.gradient(5), lazy=False)
        assert history.accepts(idle_step_of(plan)) is joins
    with pytest.raises(OpregError, match="another kernel"):
        history.note(idle_step_of(plan), params, inputs)


def test_the_launches_of_many_tables_make_one_call():
    with cpu_backend("llvm"):
        pairs = [Pair("adam", (2000, 8)), Pair("lion", (900, 33))]
        for pair in pairs:
            pair.train(range(1, 7))
    (batch,) = packed([pair.replay.launch() for pair in pairs], ())
    batch.run()
    for pair in pairs:
        same_bits(pair.lazy.arrays[0], pair.dense.arrays[0])


def rule_of(formula):
    @update_rule()
    def rule(weight: Tensor, grad: Tensor) -> Tensor:
        return formula(weight, grad)

    return Recipe(rule, {})


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        (lamb(), "reduction over all rows"),
        (adafactor(), "column|number of rows|reduction"),
        (muon(), "matrices|number of rows|reduction"),
        (rule_of(lambda w, g: w - g * tensor_mean(g * g)), "number of rows"),
        (rule_of(lambda w, g: w - g / w.shape[0]), "number of rows"),
        (rule_of(lambda w, g: w - g * tensor_max(g)), "reduction over all rows"),
        (rule_of(lambda w, g: w - g * norm(w)), "reduction over all rows"),
        (rule_of(lambda w, g: w * global_sum(g * g)), "sum over all rows"),
    ],
)
def test_rows_that_depend_on_each_other_are_refused_with_the_reason(recipe, reason):
    shapes = [(6, 4)] * 2 + [
        x.shape_for((6, 4), stacked=recipe.op.rule.stacked) for x in recipe.states((6, 4))
    ]
    specs = [Dense(np.zeros(shape, "float32")).spec for shape in shapes]
    params = recipe.op.parse(recipe.keywords(1) | recipe.flags((6, 4)))
    assert re.search(reason, idle_step_of(plan_for(recipe.op, params, specs)))


def test_arrays_that_do_not_fit_are_refused():
    pair = Pair("adam", (50, 4))
    with pytest.raises(OpregError, match="plain arrays of 50 rows"):
        Replay(pair.history, pair.inputs, Dense(np.zeros(49, "int32")))
    with pytest.raises(OpregError, match="no stretch of 50 rows"):
        pair.replay.catch_up(range(51))
    with pytest.raises(OpregError, match="cannot hold 2 rows"):
        pair.replay.reading(Dense(np.arange(2)), Dense(np.zeros(7, "float32")))


@pytest.mark.parametrize("shape", [(70001,), (9000, 10), (40, 3000), (3, 40000)])
@pytest.mark.parametrize(("recipe", "states"), [("adam", "bfloat16"), ("rowwise", None)])
@pytest.mark.parametrize("listed", [0, 2, 5000])
def test_a_step_on_every_row_takes_a_sparse_gradient_as_the_dense_one(
    shape, recipe, states, listed
):
    tables = [Table(recipe, shape, states=states) for _ in range(2)]
    gradient = tables[0].gradient(1, listed)
    for table, given in zip(tables, [gradient, Dense(gradient.to_dense())], strict=True):
        plan, params, inputs = table.call(1, given, lazy=False)
        plan.run(params, inputs, inputs[:1])
    for pair in zip(tables[0].arrays, tables[1].arrays, strict=True):
        same_bits(*pair)
