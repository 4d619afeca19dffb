import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nd
import opreg
import sym
from operators.schedules.policies import ARGUMENTS, Schedule
from opreg import parsers


def counter(t):
    return nd.array([t], dtype="int64")


def rate(t, policy, base_lr=1.0, **args):
    return nd.learning_rate(counter(t), base_lr=base_lr, policy=policy, **args).asnumpy().item()


WARMUP = {
    "start_warmup_multiplier": 0.5,
    "constant_warmup_num_iter": 1,
    "linear_warmup_num_iter": 2,
}
COSINE = {"min_lr": 0, "max_lr": 1, "period": 2, "lr_shrink": 0.5}
FROM_ZERO = {
    "fixed": ({}, [1, 1]),
    "step": ({"stepsize": 2, "gamma": 0.5}, [1, 1, 0.5, 0.5, 0.25]),
    "exp": ({"gamma": 0.5}, [1, 0.5, 0.25]),
    "inv": ({"gamma": 1, "power": 2}, [1, 1 / 4, 1 / 9]),
    "poly": ({"max_iter": 2, "power": 0.5}, [1, 0.5**0.5, 0, 0, 0]),
    "gate": ({"num_iter": 1, "multiplier_1": -1, "multiplier_2": 2}, [-1, 2, 2]),
    "alter": ({"active_period": 2, "inactive_period": 1, "active_first": False}, [0, 1, 1, 0]),
    "constantWarmup": ({"num_iter": 2}, [0.5, 0.5, 1]),
    "linearWarmup": ({"num_iter": 2}, [0, 0.5, 1, 1]),
    "pieceWarmup": ({"n1": 1, "n2": 2, "m1": 1, "m2": 2}, [1, 2, 0.5]),
    "hill": ({"num_iter": 1, "gamma": 1, "power": 1, "end_multiplier": 0.4}, [0, 1, 0.5, 0.4]),
    "slope": ({"num_iter_1": 1, "num_iter_2": 3, "multiplier_1": 1}, [1, 1, 0.5, 0, 0]),
    "cyclical": ({"stepsize": 1, "max_lr": 3, "decay": 0.5}, [1, 3, 1, 2]),
    "cosine": (COSINE, [1, 0.5, 0.5, 0.25]),
    "constantThenLinearWarmup": (WARMUP, [0.5, 0.5, 0.75, 1, 1]),
    "compositeCyclical": (
        {**WARMUP, "cyclical_step_size": 1, "cyclical_max_lr": 3},
        [0.5, 0.5, 0.75, 1, 3, 1],
    ),
    "compositeCosine": (
        {**WARMUP, **{f"cosine_{name}": value for name, value in COSINE.items()}},
        [0.5, 0.5, 0.75, 1, 0.5, 0.5],
    ),
    "composite": (
        {
            "sub_policy_num_iters": [1, 1],
            "sub_policy_0_policy": "fixed",
            "sub_policy_1_policy": "exp",
            "sub_policy_1_gamma": 0.5,
            "sub_policy_1_lr_scale": 2,
        },
        [1, 1, 0.5, 0.25],
    ),
}


@pytest.mark.parametrize("policy", FROM_ZERO)
def test_each_policy_follows_its_formula_in_both_fronts_and_through_json(policy):
    args, expected = FROM_ZERO[policy]
    assert [rate(t, policy, **args) for t in range(len(expected))] == pytest.approx(expected)
    graph = sym.LearningRate(sym.Variable("t"), base_lr=-1, policy=policy, **args)
    (last,) = sym.load_json(graph.tojson()).eval(t=counter(len(expected) - 1))
    assert last.asnumpy().item() == pytest.approx(-expected[-1])


@pytest.mark.parametrize("growth", [2, 3, 5, 10, 1.5, 0.5])
def test_cosine_restarts_exactly_where_a_period_ends(growth):
    schedule = Schedule("cosine", min_lr=0, max_lr=1, period=256, t_mult=growth, lr_shrink=1)
    for cycle in range(1, 7):
        start = int(sum(256 * Fraction(growth) ** k for k in range(cycle)))
        assert schedule(start, 1) == 1
        assert schedule(start - 1, 1) < 0.05


def test_degenerate_schedules_give_their_limits():
    assert rate(0, "linearWarmup", num_iter=0) == 1
    assert rate(3, "constantThenLinearWarmup", **WARMUP | {"linear_warmup_num_iter": 0}) == 1
    assert rate(20, "cosine", period=10, t_mult=0.5) == 0
    assert rate(2**62, "exp", gamma=0.5) == 0
    assert rate(5, "alter", active_period=0, inactive_period=3) == 0


def values_for(parser):
    if isinstance(parser, parsers.Int):
        return st.sampled_from([0, 1, 2, 7, 2**62])
    if isinstance(parser, parsers.Float):
        return st.sampled_from([0, 1e-300, 0.5, 1, 1 + 2**-52, 2, 1e300, -1, -1e308])
    return st.booleans()


def test_extreme_arguments_give_a_finite_rate_or_our_error():
    answered = set()

    @settings(derandomize=True, max_examples=300, deadline=None)
    @given(st.data())
    def try_one(data):
        policy = data.draw(st.sampled_from(sorted(ARGUMENTS)))
        args = {param.name: data.draw(values_for(param.parser)) for param in ARGUMENTS[policy]}
        t, base_lr = data.draw(values_for(parsers.Int())), data.draw(values_for(parsers.Float()))
        try:
            found = Schedule(policy, **args)(t, base_lr)
        except opreg.OpregError:
            return
        assert math.isfinite(found)
        answered.add(policy)

    try_one()
    assert len(answered) > len(ARGUMENTS) / 2


PIECE = {"policy": "composite", "sub_policy_num_iters": [5], "sub_policy_0_policy": "fixed"}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"policy": "Cosine"}, "did you mean 'cosine'"),
        ({"policy": "step", "gamma": 0.5}, "stepsize must be given"),
        ({"policy": "exp", "gamma": 0}, "gamma: expected finite float > 0"),
        ({"policy": "exp", "gamma": math.nan}, "gamma: expected"),
        ({"policy": "exp", "gama": 0.5}, "did you mean 'gamma'"),
        ({"policy": "exp", "gamma": 0.5, "power": 2}, "policy exp: it has no argument 'power'"),
        ({"policy": "fixed", "sub_policy_0_gamma": 2}, "no argument 'sub_policy_0_gamma'"),
        ({"policy": "alter", "active_period": 0, "inactive_period": 0}, "both be 0"),
        ({"policy": "slope", "num_iter_1": 3, "num_iter_2": 3}, "less than num_iter_2"),
        ({"policy": "compositeCosine", "cosine_min_lr": 0.9}, "exceeds max_lr"),
        ({"policy": "compositeCyclical", "base_lr": 0}, "cannot be 0"),
        ({**PIECE, "sub_policy_num_iters": []}, "cannot be empty"),
        ({**PIECE, "sub_policy_1_policy": "fixed"}, "the last piece is 0"),
        ({**PIECE, "sub_policy_0_gamma": 0.5}, "sub_policy_0: it has no argument 'gamma'"),
        ({**PIECE, "sub_policy_0_policy": "composite"}, "sub_policy_0_policy: expected"),
    ],
)
def test_bad_arguments_are_refused_when_the_graph_is_built(args, message):
    with pytest.raises(ValueError, match=message):
        sym.learning_rate(sym.Variable("t"), **{"base_lr": 1, **args})


@pytest.mark.parametrize(
    ("iteration", "message"),
    [
        (np.array([-1]), "cannot be negative"),
        (np.array([200]), "too large for float32"),
        (np.array([2000]), "no finite rate at iteration 2000"),
        (np.array([1, 2]), r"iteration has shape \(2,\)"),
        (np.array([1.0]), "iteration has dtype float64"),
    ],
)
def test_a_bad_counter_is_refused_and_nothing_is_written(iteration, message):
    out, given = nd.ones(1), nd.array(iteration, dtype=iteration.dtype)
    with pytest.raises(opreg.OpregError, match=message):
        nd.learning_rate(given, base_lr=1, policy="exp", gamma=2, out=out)
    assert out.asnumpy() == 1


def test_the_rate_is_shaped_like_the_counter():
    found = nd.learning_rate(nd.array([[3]], dtype="int64"), base_lr=2, policy="fixed")
    assert (found.shape, found.dtype) == ((1, 1), np.float32)


def test_a_graph_infers_the_counter_and_feeds_the_rate_to_an_update():
    lr = sym.learning_rate(sym.Variable("t"), base_lr=1, policy="exp", gamma=0.5)
    step = sym.signsgd_update(sym.Variable("w"), sym.Variable("g"), lr=lr)
    executor = step.simple_bind(w=(2,), grad_req="null")
    assert (executor.arg_dict["t"].shape, executor.arg_dict["t"].dtype) == ((1,), np.int64)
    for t in (1, 3):
        (moved,) = executor.forward(t=counter(t), g=nd.array([1, -1]))
        assert moved.asnumpy().tolist() == [-(0.5**t), 0.5**t]


def test_the_counter_may_be_a_plain_integer_or_go_by_caffe2s_name():
    policy = {"base_lr": 8, "policy": "step", "stepsize": 100, "gamma": 0.5}
    counter, net, workspace = nd.array([200], dtype="int64"), sym.Net(), sym.Workspace()
    net.LearningRate(200, "plain", **policy)
    net.LearningRate([], "named", iterations=sym.Blob("t"), **policy)
    workspace["t"] = counter
    workspace.run(net)
    saved = sym.load_json(sym.LearningRate(200, **policy).tojson())
    rates = [
        nd.LearningRate(200, 8, "step", stepsize=100, gamma=0.5),
        nd.LearningRate(iterations=counter, **policy),
        *(nd.LearningRate(iterations=t, **policy) * 2 ** (t // 100 - 2) for t in (100, 300)),
        *saved.eval(),
        *sym.LearningRate(iterations=sym.var("t"), **policy).eval(t=counter),
    ]
    assert [rate.asscalar() for rate in rates] == [2] * 6
    assert [workspace[name].asscalar() for name in ("plain", "named")] == [2, 2]
    with pytest.raises(opreg.OpregError, match="given twice"):
        nd.LearningRate(counter, iterations=3, **policy)
