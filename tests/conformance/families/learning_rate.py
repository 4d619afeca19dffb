"""nd.op.learning_rate against Caffe2's LearningRate; see docs/schedules.md.

Each drawing function returns a policy's arguments, the iterations at which its formula
changes, and a test for the iterations at which Caffe2's float32 arithmetic can be trusted.
"""

import bisect
import itertools

import numpy as np

PEER = "legacy"

FAR = [10**4, 10**6, 2**24 - 99, 2**31, 2**32, 10**12, 2**53]


def real(rng, low, high):
    """A number that float32 holds exactly, so that rounding the arguments changes nothing."""
    return float(np.float32(rng.uniform(low, high)))


def count(rng, low=1, high=60):
    return int(rng.integers(low, high))


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def some(rng, share, **args):
    """Keeps each optional argument with the probability share."""
    return {name: value for name, value in args.items() if rng.random() < share}


def anywhere(t):
    return True


def fixed(rng, share):
    return {}, [], anywhere


def step(rng, share):
    size = pick(rng, count(rng), count(rng, 10**8, 10**9))
    args = {"stepsize": size, "gamma": real(rng, 0.1, 0.99)}
    return args, [size, 2 * size, 7 * size], anywhere


def exp(rng, share):
    return {"gamma": pick(rng, real(rng, 0.5, 0.99), real(rng, 0.9999, 0.999999))}, [], anywhere


def inv(rng, share):
    return {"gamma": real(rng, 0.001, 0.5), "power": real(rng, 0.3, 2)}, [], anywhere


def poly(rng, share):
    last = count(rng, 5, 200)
    return {"max_iter": last, "power": real(rng, 0.5, 3)}, [last], lambda t: t <= last


def gate(rng, share):
    first, second = real(rng, -1, 2), real(rng, -1, 2)
    edge = pick(rng, count(rng), count(rng, 2**25, 2**30))
    args = some(rng, share, multiplier_1=first, multiplier_2=second, num_iter=edge)
    return args, [edge], anywhere


def alter(rng, share):
    on, off = count(rng, 1, 20), count(rng, 0, 20)
    args = some(rng, share, active_first=pick(rng, False, False, True))
    args.update(active_period=on, inactive_period=off)
    return args, [on, off, on + off, 2 * on + off, on + 2 * off], anywhere


def linear_warmup(rng, share):
    edge = count(rng)
    return some(rng, share, start_multiplier=real(rng, 0, 1.5), num_iter=edge), [edge], anywhere


def constant_warmup(rng, share):
    edge = count(rng)
    return dict(some(rng, share, multiplier=real(rng, 0.01, 2)), num_iter=edge), [edge], anywhere


def piece_warmup(rng, share):
    n1, n2 = count(rng, 1, 30), count(rng, 20, 60)
    levels = {name: real(rng, 0, 2) for name in ("m1", "m2", "m3")}
    return some(rng, share, n1=n1, n2=n2, **levels), [n1, n2], anywhere


def hill(rng, share):
    top = count(rng)
    args = some(rng, share, start_multiplier=real(rng, 0, 1), end_multiplier=real(rng, 0, 0.6))
    return dict(args, num_iter=top, **inv(rng, share)[0]), [top], anywhere


def slope(rng, share):
    begin = count(rng)
    end = begin + count(rng)
    args = some(rng, share, multiplier_1=real(rng, 0.5, 2), multiplier_2=real(rng, 0, 1))
    return dict(args, num_iter_1=begin, num_iter_2=end), [begin, end], anywhere


def cyclical(rng, share):
    size = pick(rng, count(rng, 2, 40), 2 ** count(rng, 1, 6))
    args = some(rng, share, max_lr=real(rng, 0.1, 2), decay=real(rng, 0.5, 1))
    # Caffe2 loses the phase after a few cycles unless t / stepsize is exact in float32.
    last = 2**24 if size & (size - 1) == 0 else 8 * size
    return dict(args, stepsize=size), [size * k for k in range(1, 6)], lambda t: t <= last


def cosine(rng, share):
    args = some(
        rng,
        share,
        min_lr=real(rng, 0, 0.1),
        max_lr=real(rng, 0.5, 2),
        period=count(rng, 4, 40),
        t_mult=pick(rng, 1.0, 2.0, real(rng, 1.1, 3), real(rng, 0.6, 0.9)),
        lr_shrink=pick(rng, 1.0, real(rng, 0.5, 1), real(rng, 0.5, 1)),
    )
    period, growth = args.get("period", 50), args.get("t_mult", 1.0)
    starts = list(itertools.accumulate(period * growth**k for k in range(4)))

    def trusted(t):
        # Caffe2 finds the period with logarithms and can miss a restart that falls right on t.
        clear = growth in (1, 2) or all(abs(t - start) > 0.01 for start in starts)
        return clear and t < (2**24 if growth >= 1 else starts[-1])

    return args, [round(start) for start in starts], trusted


def warmup(rng, share):
    args = some(
        rng,
        share,
        start_warmup_multiplier=real(rng, 0.01, 0.9),
        constant_warmup_num_iter=count(rng),
        linear_warmup_num_iter=count(rng),
    )
    flat = args.get("constant_warmup_num_iter", 10**7)
    ramp = args.get("linear_warmup_num_iter", 10**7)
    return args, [flat, flat + ramp // 3, flat + ramp], anywhere


def after_warmup(rng, share, later_args, later_marks, trusted):
    args, marks, _ = warmup(rng, share)
    end = marks[-1]
    marks += [end + mark for mark in later_marks]
    return dict(args, **later_args), marks, lambda t: t < end or trusted(t - end)


def composite_cyclical(rng, share):
    args, marks, trusted = cyclical(rng, share)
    args["step_size"] = args.pop("stepsize")
    if rng.random() >= share:
        del args["step_size"]
        marks, trusted = [k * 400_000 for k in range(1, 9)], lambda t: t <= 8 * 10**6
    args = {"cyclical_" + name: value for name, value in args.items()}
    return after_warmup(rng, share, args, marks, trusted)


def composite_cosine(rng, share):
    args, marks, trusted = cosine(rng, share)
    args = {"cosine_" + name: value for name, value in args.items()}
    return after_warmup(rng, share, args, marks, trusted)


def composite(rng, share):
    lengths = [count(rng, 1, 30) for _ in range(count(rng, 1, 5))]
    ends = list(itertools.accumulate(lengths))
    args, marks, tests = {"sub_policy_num_iters": lengths}, list(ends), []
    for i in range(len(lengths)):
        policy = pick(rng, *(name for name in POLICIES if name != "composite"))
        own, own_marks, trusted = POLICIES[policy](rng, share)
        own.update(some(rng, share, lr_scale=real(rng, 0.1, 2)), policy=policy)
        args.update({f"sub_policy_{i}_{name}": value for name, value in own.items()})
        marks += own_marks
        tests.append(trusted)
    # At iteration 0 Caffe2 reads outside its table of sub-policies.
    return args, marks, lambda t: t > 0 and tests[bisect.bisect_left(ends[:-1], t)](t)


POLICIES = {
    "fixed": fixed,
    "step": step,
    "exp": exp,
    "inv": inv,
    "poly": poly,
    "gate": gate,
    "alter": alter,
    "linearWarmup": linear_warmup,
    "constantWarmup": constant_warmup,
    "pieceWarmup": piece_warmup,
    "hill": hill,
    "slope": slope,
    "cyclical": cyclical,
    "cosine": cosine,
    "constantThenLinearWarmup": warmup,
    "compositeCyclical": composite_cyclical,
    "compositeCosine": composite_cosine,
    "composite": composite,
}
REPEATS = {"fixed": 2, "cosine": 12, "compositeCosine": 10, "composite": 20}


def draw(rng, policy, share):
    args, marks, trusted = POLICIES[policy](rng, share)
    times = {mark + offset for mark in [1, *marks] for offset in (-1, 0, 1)}
    times.update(count(rng, 0, 150) for _ in range(12))
    times.update(far + count(rng, 0, 99) for far in FAR)
    base_lr = real(rng, 0.05, 1) * pick(rng, 1, -1)
    return {
        "args": dict(args, base_lr=base_lr, policy=policy),
        "iterations": sorted(t for t in times if t >= 0 and trusted(t)),
        "rtol": 2e-5,
        "atol": 1e-30 if policy in ("step", "exp", "inv") else 2e-6,
    }


def refusals(rng):
    nested = {"sub_policy_num_iters": [count(rng)], "sub_policy_0_policy": "composite"}
    empty = {"sub_policy_num_iters": [count(rng), 0]}
    empty.update(sub_policy_0_policy="fixed", sub_policy_1_policy="fixed")
    wrong = {
        "unknown-refused": {"policy": pick(rng, "linear", "Fixed", "warmup")},
        "composite-refused-nested": dict(nested, policy="composite"),
        "composite-refused-empty-piece": dict(empty, policy="composite"),
        "composite-refused-no-pieces": {"policy": "composite"},
        "composite-refused-no-policy": {"policy": "composite", "sub_policy_num_iters": [5]},
    }
    for name, args in wrong.items():
        yield dict(draw(rng, "fixed", 1), id=name, wrong=dict(args, base_lr=0.5))


def cases(rng):
    for policy in POLICIES:
        for i in range(REPEATS.get(policy, 7)):
            label, share = {0: ("defaults", 0), 1: ("all", 1)}.get(i, (i, 0.75))
            yield dict(draw(rng, policy, share), id=f"{policy}-{label}")
    alias = draw(rng, "cyclical", 1)
    yield dict(alias, id="cyclic-alias", args=dict(alias["args"], policy="cyclic"))
    yield from refusals(rng)


def caffe2_rate(t, args):
    from caffe2.python import core, workspace

    if args["policy"] == "cyclic":  # The name in Caffe2's documentation; its code wants this one.
        args = dict(args, policy="cyclical")
    workspace.FeedBlob("t", np.array([t], "int64"))
    workspace.RunOperatorOnce(core.CreateOperator("LearningRate", ["t"], ["rate"], **args))
    return workspace.FetchBlob("rate")


def opreg_rate(t, args):
    import nd

    return nd.op.learning_rate(nd.array([t], dtype="int64"), **args).asnumpy()


def run(case, peer):
    rate = caffe2_rate if peer else opreg_rate
    result = {f"at {t}": rate(t, case["args"]).reshape(-1) for t in case["iterations"]}
    if "wrong" in case:
        try:
            rate(1, case["wrong"])
        except (ValueError, TypeError, RuntimeError):
            result["refused"] = True
    return result
