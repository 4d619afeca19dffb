"""Trains one table twice: with steps on every row, and with steps on listed rows and replay."""

import numpy as np

from operators.optimizers.adagrad import rowwise_adagrad
from operators.optimizers.adam import adam
from operators.optimizers.adamax import adamax
from operators.optimizers.lion import lion
from operators.optimizers.nadam import nadam
from operators.optimizers.signum import signum
from opreg import Rate, RowState, State, StepCount, Tensor
from opreg.core.dtypes import FLOAT32, named, widened
from opreg.device.context import CPU, moved
from opreg.kernel import row_mean, sqrt, tanh
from opreg.rules import variants
from opreg.rules.recipes import Recipe
from opreg.rules.replay import History, Replay, idle_step_of
from opreg.rules.update import update_rule
from opreg.runtime.dispatch import plan_for
from opreg.storage import Dense, RowSparse


@update_rule()
def own_rule(
    weight: Tensor,
    grad: Tensor,
    mean: State,
    size: RowState,
    last: State,
    pull: Tensor,
    *,
    lr: Rate,
    t: StepCount,
) -> Tensor:
    mean[...] = 0.8 * mean + sqrt(abs(grad) + lr) * tanh(weight - last) + pull * weight
    size[...] = 0.9 * size + row_mean(mean * mean) / weight.shape[1]
    last[...] = grad
    return weight - lr * t**-0.5 * mean / (sqrt(size) + 0.1)


RECIPES = {
    "adam": lambda lr: adam(lr, weight_decay=0.01),
    "amsgrad": lambda lr: adam(lr, weight_decay=0.01, amsgrad=True),
    "signum": lambda lr: signum(lr, 0.9 - lr, weight_decay=0.01),
    "lion": lambda lr: lion(lr, weight_decay=0.1),
    "adamax": lambda lr: adamax(lr, weight_decay=0.01),
    "nadam": lambda lr: nadam(lr, weight_decay=0.01),
    "rowwise": lambda lr: rowwise_adagrad(lr, weight_decay=0.01),
    "own": lambda lr: Recipe(own_rule, {"lr": lr}, initial={"pull": 0.05}),
}


def host(storage):
    return np.array(moved(storage.array, CPU))


def same_bits(first, second):
    assert host(first).tobytes() == host(second).tobytes()


class Table:
    """A weight and its states, at some precision."""

    def __init__(
        self, recipe, shape, ctx=CPU, dtype="float32", states=None, master=False, **handling
    ):
        self.recipe, self.ctx, self.handling, self.dtype = (
            RECIPES[recipe],
            ctx,
            handling,
            named(dtype),
        )
        first = self.recipe(0.1)
        op, layouts = variants.with_wide_states(first.op), first.states(shape)
        if master:
            op = variants.with_master(op, self.dtype)
        self.seeded = bool(states) or (self.dtype.itemsize == 2 and not master)
        if self.seeded:
            op = variants.rounding_stochastically(op)
        if states == "int8":
            op = variants.in_eight_bits(op)
        self.op = variants.with_lazy_rows(variants.handling_gradients(op) if handling else op)
        weight = np.random.default_rng(0).normal(size=shape).astype(self.dtype)
        arrays = []
        for layout in layouts:
            narrow = states and variants.fits_eight_bits(layout)
            if narrow and states == "int8":
                parts = [(each, each.dtype) for each in variants.codes_and_scales(layout)]
            else:
                parts = [(layout, named(states) if narrow else widened(self.dtype))]
            arrays += [np.full(x.shape_for(shape, stacked=False), x.initial, t) for x, t in parts]
        self.arrays = [*map(self.placed, [weight, *arrays, *[weight.astype(FLOAT32)] * master])]

    def placed(self, array):
        return Dense.copy_of(moved(array, self.ctx))

    def call(self, step, gradient, *, lazy):
        """The plan, the parameters and the inputs of a step, whose rate follows a schedule."""
        recipe = self.recipe(0.02 + 0.01 * np.sin(step))
        keywords = recipe.keywords(step) | recipe.flags(gradient.spec.shape) | self.handling
        params = self.op.parse(
            keywords | {"lazy_update": lazy} | ({"seed": step} if self.seeded else {})
        )
        inputs = [self.arrays[0], gradient, *self.arrays[1:]]
        return plan_for(self.op, params, [each.spec for each in inputs]), params, inputs

    def gradient(self, step, listed=3):
        """Its values are small whole numbers, whose norm is the same in any order of summing."""
        rng, shape = np.random.default_rng(step), self.arrays[0].spec.shape
        rows = np.unique(rng.integers(0, shape[0], listed))
        values = rng.integers(-3, 4, (len(rows), *shape[1:])).astype(self.dtype)
        return RowSparse(self.placed(values), self.placed(rows), shape)


class Pair:
    def __init__(self, recipe, shape, capacity=8, **options):
        self.dense, self.lazy = (Table(recipe, shape, **options) for _ in range(2))
        plan, _, self.inputs = self.lazy.call(1, self.lazy.gradient(1), lazy=True)
        self.history = History(idle_step_of(plan), self.lazy.ctx, capacity)
        marks = self.lazy.placed(np.zeros(shape[0], "int32"))
        self.replay = Replay(self.history, self.inputs, marks)

    def train(self, steps, listed=3):
        for step in steps:
            gradient = self.lazy.gradient(step, listed)
            plan, params, inputs = self.dense.call(step, Dense(gradient.to_dense()), lazy=False)
            plan.run(params, inputs, inputs[:1])

            plan, params, inputs = self.lazy.call(step, gradient, lazy=True)
            self.replay.catch_up(gradient.rows)
            self.replay.history.note(idle_step_of(plan), params, inputs)
            plan.run(params, inputs, inputs[:1])
            self.replay.stepped(gradient.rows)

    def check(self):
        """Reading gives the dense run's rows and writes nothing, and catching up gives them all."""
        weight, arrays = self.lazy.arrays[0], [*self.lazy.arrays, self.replay.marks]
        before = [host(each).tobytes() for each in arrays]
        assert before[0] != host(self.dense.arrays[0]).tobytes(), "no row is behind"
        ids = np.random.default_rng(0).integers(0, weight.spec.shape[0], 2 * weight.spec.shape[0])
        out = Dense.empty(weight.spec.but(shape=(len(ids), *weight.spec.shape[1:])))
        self.replay.reading(self.lazy.placed(ids), out)()
        assert host(out).tobytes() == host(self.dense.arrays[0])[ids].tobytes()
        assert [host(each).tobytes() for each in arrays] == before

        self.replay.catch_up()
        for pair in zip(self.lazy.arrays, self.dense.arrays, strict=True):
            same_bits(*pair)
        assert (host(self.replay.marks) == self.replay.history.count).all()
