"""Forward values and gradients under mx.autograd.record().

A case is a line of code and its arrays. Those named x, y, w and b get a gradient; labels, indices
and csr data do not. "head" is repeated to fill the output's shape and passed to backward().

Not covered, because MXNet is wrong there: the gradient of selu, and grad_req="add" straight into
mean, clip or an Output operator.
"""

import numpy as np

from . import _nd
from ._nd import call, chance, dims, integer, number, pick, signed, some, uniform, whole

PEER = "legacy"

DIFFERENTIATED = ("x", "y", "w", "b")
WRONG_WITH_ADD = ("mean", "clip/corner", "Output")
UNARY = {  # the range of the input; None is either sign, away from zero
    None: "abs negative square reciprocal relu sigmoid softsign sign",
    (-2, 2): "tanh exp expm1 sin cos arctan sinh cosh erf",
    (0.3, 3): "sqrt rsqrt cbrt log log2 log10 log1p",
    (-0.8, 0.8): "tan arcsin arccos arctanh",
}


def distinct(rng, shape):
    """Non-zero values at least 0.02 apart: no ties in a maximum."""
    size = int(np.prod(shape))
    values = (rng.permutation(size) + rng.uniform(0.2, 0.8, size)) * max(0.04, 2 / size) + 0.3
    return (values * rng.choice([-1, 1], size)).reshape(shape).astype("float32")


def any_axis(rng, x):
    return integer(rng, -x.ndim, x.ndim - 1)


def elementwise(rng):
    for span, names in UNARY.items():
        for name in names.split():
            shape, dtype = dims(rng, low=2, high=4), pick(rng, "float32", "float32", "float64")
            x = uniform(rng, shape, *span, dtype) if span else signed(rng, shape, 0.2, 2, dtype)
            yield name, f"nd.{name}(x)", {"x": x}
    x = {"x": whole(rng, dims(rng, 2, 2, low=3), -2, 2)}  # on the corners
    yield "relu/corner", "nd.relu(x) + 2 * nd.abs(x)", x
    yield "clip/corner", "nd.clip(x, -1, 1)", x
    k = number(rng, 0.5, 3)
    for name, code in [("add", f"({k} - x) * (x + {k})"), ("div", f"x / {k} + {k} / x")]:
        yield name + "/scalar", code, {"x": signed(rng, dims(rng), 0.5)}
    yield "power/scalar", f"x ** {k} + {k} ** x", {"x": uniform(rng, dims(rng), 0.3, 2)}
    yield "maximum/scalar", f"nd.maximum(x, {k / 2})", {"x": uniform(rng, dims(rng, low=2))}
    yield "cast", "nd.cast(x, dtype='float64') ** 2", {"x": uniform(rng, dims(rng))}


def binary(rng):
    for name in ("add", "sub", "mul", "div"):
        x, y = signed(rng, (2, *dims(rng)), 0.5)
        yield f"elemwise_{name}", f"nd.elemwise_{name}(x, y)", {"x": x, "y": y}
    symbols = {"add": "+", "sub": "-", "mul": "*", "div": "/", "power": "**"}
    for name in [*symbols, *symbols, "maximum", "minimum"]:
        shape = dims(rng, 2, 3, low=2, high=4)
        left, right = (tuple(pick(rng, 1, size, size) for size in shape) for _ in range(2))
        x, y = uniform(rng, left, 0.5, 2), uniform(rng, right[integer(rng, 0, 1) :], 0.5, 2)
        code = (
            f"x {symbols[name]} y"
            if name in symbols and chance(rng)
            else f"nd.broadcast_{name}(x, y)"
        )
        yield f"broadcast_{name}", code, {"x": x, "y": y}
    x, y = signed(rng, (2, *dims(rng, low=2)))
    yield "where", "nd.where(x > 0, x * x, y)", {"x": x, "y": y}
    yield "add_n", "nd.add_n(x, y, x)", {"x": x, "y": y}


def reductions(rng):
    for name in ("sum", "sum", "sum", "mean", "mean", "mean", "prod", "max", "max", "min"):
        shape = dims(rng, 2, 3, low=2, high=3)
        x = distinct(rng, shape) if name in ("max", "min") else signed(rng, shape, 0.5, 1.5)
        axes = tuple(rng.permutation(x.ndim)[: integer(rng, 1, x.ndim - 1)].tolist())
        options = pick(
            rng, {}, {"axis": any_axis(rng, x)}, {"axis": axes}, {"axis": axes, "exclude": True}
        )
        yield name, call(f"nd.{name}", "x", **options, **some(rng, keepdims=True)), {"x": x}
    yield "max/ties", "nd.max(x, axis=1)", {"x": whole(rng, dims(rng, 2, 2, low=4), 0, 2)}
    x = signed(rng, dims(rng, 2, 3, low=2))
    yield "norm", "nd.norm(x)", {"x": x}
    yield "norm", call("nd.norm", "x", ord=integer(rng, 1, 2), axis=any_axis(rng, x)), {"x": x}


def shapes(rng):
    x, y = uniform(rng, (2, *dims(rng, 3, 3, low=2, high=4)))
    axis, order = any_axis(rng, x), tuple(rng.permutation(3).tolist())
    for name, code in [
        ("reshape", f"x.reshape({pick(rng, (-1,), (0, -1), (-3, 0))})"),
        ("transpose", f"nd.transpose(x, axes={order})"),
        ("flatten", "nd.flatten(x)"),
        ("expand_dims", f"nd.expand_dims(x, axis={axis})"),
        ("broadcast_to", f"nd.broadcast_to(x[:1], shape={(integer(rng, 2, 4), *x.shape[1:])})"),
        ("slice", f"nd.slice(x, begin=(1, 0), end=(None, {integer(rng, 1, x.shape[1])}))"),
        ("slice_axis", f"nd.slice_axis(x, axis={axis}, begin=1, end=None)"),
        ("getitem", f"x[{integer(rng, 0, len(x) - 1)}]"),
        ("getitem", f"x[:, {pick(rng, '1:', '::2', '-1')}]"),
        (
            "split",
            f"parts = nd.split(x, num_outputs={x.shape[axis]}, axis={axis}); parts[0] * parts[-1]",
        ),
        ("tile", f"nd.tile(x, reps={dims(rng, 1, 2, low=2, high=3)})"),
    ]:
        yield name, code, {"x": x}
    yield "concat", f"nd.concat(x, y, x, dim={axis})", {"x": x, "y": y}
    yield "stack", f"nd.stack(x, y, axis={axis})", {"x": x, "y": y}
    yield (
        "take",
        f"nd.take(x, i, axis={axis % 3})",
        {"x": x, "i": whole(rng, (2, 3), 0, x.shape[axis] - 1)},
    )
    i = whole(rng, x.sum(axis).shape, 0, x.shape[axis] - 1)
    yield "pick", f"nd.pick(x, i, axis={axis})", {"x": x, "i": i}


def layers(rng):
    for left, right in [(False, False), (False, True), (True, False), (True, True)]:
        n, k, m, batch = dims(rng, 4, 4, high=4)
        x, y = uniform(rng, (batch, n, k)), uniform(rng, (batch, k, m))
        x, y = x.swapaxes(1, 2) if left else x, y.swapaxes(1, 2) if right else y
        flags = {"transpose_a": left, "transpose_b": right}
        yield "dot", call("nd.dot", "x", "y", **flags), {"x": x[0], "y": y[0]}
        if left == right:
            yield "batch_dot", call("nd.batch_dot", "x", "y", **flags), {"x": x, "y": y}
    for ndim, flatten, bias in [
        (2, True, True),
        (2, True, False),
        (3, True, True),
        (3, False, True),
    ]:
        x, hidden = uniform(rng, dims(rng, ndim, ndim, high=4)), integer(rng, 1, 5)
        inputs = {"x": x, "w": uniform(rng, (hidden, x[0].size if flatten else x.shape[-1]))}
        inputs.update({"b": uniform(rng, hidden)} if bias else {})
        options = {**({} if bias else {"no_bias": True}), **({} if flatten else {"flatten": False})}
        yield (
            "FullyConnected",
            call("nd.FullyConnected", *inputs, num_hidden=hidden, **options),
            inputs,
        )
    for kind in ("relu", "sigmoid", "tanh", "softrelu", "softsign"):
        yield (
            f"Activation/{kind}",
            f"nd.Activation(x, act_type={kind!r})",
            {"x": signed(rng, dims(rng, low=2))},
        )
    yield "LeakyReLU/leaky", "nd.LeakyReLU(x)", {"x": signed(rng, dims(rng, low=2))}
    for kind in ("leaky", "elu", "gelu"):
        slope = {"slope": number(rng, 0.05, 0.9)} if kind in ("leaky", "elu") else {}
        code = call("nd.LeakyReLU", "x", act_type=kind, **slope)
        yield f"LeakyReLU/{kind}", code, {"x": signed(rng, dims(rng, low=2))}
    x = signed(rng, dims(rng, 2, 3, low=2))
    inputs = {"x": x, "w": uniform(rng, x.shape[1], 0.1, 0.9)}
    yield "LeakyReLU/prelu", "nd.LeakyReLU(x, w, act_type='prelu')", inputs
    for name in ("softmax", "log_softmax"):
        for offset in (0, 0, 100):  # exp(100) overflows float32
            x = uniform(rng, dims(rng, low=2, high=4)) + np.float32(offset)
            options = some(
                rng,
                axis=any_axis(rng, x),
                **({} if offset else {"temperature": number(rng, 0.5, 3)}),
            )
            yield name, call(f"nd.{name}", "x", **options), {"x": x}


def losses(rng):
    """The Output operators make their own gradient and ignore the head."""
    for options in [
        {},
        {"normalization": "batch"},
        {"use_ignore": True, "ignore_label": 1},
        {"use_ignore": True, "ignore_label": 1, "normalization": "valid"},
        {"multi_output": True},
    ]:
        x = uniform(
            rng,
            dims(rng, 2, 2, low=3) + ((integer(rng, 2, 3),) if "multi_output" in options else ()),
        )
        inputs = {"x": x, "label": whole(rng, x[:, 0].shape, 0, x.shape[1] - 1)}
        scale = some(rng, grad_scale=number(rng, 0.3, 3))
        yield "SoftmaxOutput", call("nd.SoftmaxOutput", "x", "label", **options, **scale), inputs
    for _ in range(2):
        x = uniform(rng, dims(rng, 2, 2, low=2))
        inputs = {"x": x, "label": whole(rng, len(x), 0, x.shape[1] - 1)}
        yield "softmax_cross_entropy", "nd.softmax_cross_entropy(x, label)", inputs
    for name in ("LinearRegressionOutput", "LogisticRegressionOutput"):
        for width in (1, integer(rng, 2, 5)):
            x = uniform(rng, (integer(rng, 2, 5), width))
            inputs = {"x": x, "label": uniform(rng, x.shape if width > 1 else len(x), 0, 1)}
            yield (
                name,
                call(f"nd.{name}", "x", "label", **some(rng, grad_scale=number(rng, 0.3, 3))),
                inputs,
            )


def graphs(rng):
    for name, code in [
        ("BlockGrad", "nd.BlockGrad(x) * x + nd.BlockGrad(y)"),
        ("stop_gradient", "nd.stop_gradient(x * y) + x * y"),
        ("detach", "(x * y).detach() * x + y"),
        ("clip/chain", "nd.clip(x + y, -0.5, 0.5) * x"),
        ("mul/input_twice", "x * x * y"),
        ("dot/input_twice", "nd.dot(x, x, transpose_b=True) + y.sum()"),
        ("tanh/shared_node", "h = nd.tanh(x * y); h * nd.exp(h) + h"),
        ("softmax/chain", "-(nd.log(nd.softmax(nd.dot(x, y.T))) * nd.sigmoid(y[:, :1])).mean()"),
    ]:
        x, y = uniform(rng, (2, *dims(rng, 2, 2, low=2)), -1, 1)
        yield name, code, {"x": x, "y": y}


def lookups(rng):
    """Yields (name, code, inputs, the stype of the gradient of w)."""
    for stype in ("default", "default", "row_sparse", "row_sparse", "row_sparse", "row_sparse"):
        w = uniform(rng, (integer(rng, 6, 12), integer(rng, 1, 4)))
        i = rng.choice(rng.permutation(len(w))[:3], dims(rng, 1, 2, low=4)).astype(
            pick(rng, "float32", "int32")
        )
        options = {"sparse_grad": True} if stype == "row_sparse" else {}
        code = call("nd.Embedding", "i", "w", input_dim=len(w), output_dim=w.shape[1], **options)
        yield f"Embedding/{stype}", code, {"i": i, "w": w}, stype
    for stype in ("default", "row_sparse", "row_sparse", "row_sparse"):
        data = _nd.holey(rng, (integer(rng, 3, 5), integer(rng, 5, 10)))
        inputs = {"data": _nd.csr(data), "w": uniform(rng, (data.shape[1], integer(rng, 1, 4)))}
        yield (
            f"dot/csr/{stype}",
            pick(rng, "nd.dot(data, w)", "nd.sparse.dot(data, w)"),
            inputs,
            stype,
        )


def make_case(rng, code, inputs, stype=None, grad_req="write", passes=1):
    head = signed(rng, 29, 0.3, 1.5)
    case = {"code": code, "inputs": inputs, "stype": stype, "grad_req": grad_req, "passes": passes}
    return {**case, "head": head if chance(rng, 0.85) else None, "rtol": 3e-5, "atol": 1e-5}


def named_cases(rng):
    dense = [
        item
        for group in (elementwise, binary, reductions, shapes, layers, losses)
        for item in group(rng)
    ]
    for name, code, inputs in dense + list(graphs(rng)):
        yield name, make_case(rng, code, inputs)
    for name, code, inputs, stype in lookups(rng):
        yield name, make_case(rng, code, inputs, stype)
    accumulating = [item for item in dense if not item[0].endswith(WRONG_WITH_ADD)]
    for grad_req in ["add"] * 10 + [
        "write"
    ] * 2:  # a later pass adds to the gradient, or replaces it
        name, code, inputs = pick(rng, *accumulating)
        yield (
            f"{name}/grad_req_{grad_req}",
            make_case(rng, code, inputs, None, grad_req, integer(rng, 2, 3)),
        )


def cases(rng):
    return _nd.numbered(named_cases(rng))


def run(case, peer):
    mx = _nd.library(peer)
    arrays = {name: _nd.load(mx, spec) for name, spec in case["inputs"].items()}
    leaves = {name: array for name, array in arrays.items() if name in DIFFERENTIATED}
    for leaf in leaves.values():
        leaf.attach_grad(grad_req=case["grad_req"], stype=case["stype"])
    for turn in range(case["passes"]):
        with mx.autograd.record():
            output = _nd.evaluate(mx, case["code"], arrays)
        forward = _nd.observe(output)
        if case["head"] is None:
            output.backward()
        else:
            output.backward(
                mx.nd.array(
                    np.resize(np.roll(case["head"], turn), output.shape), dtype=output.dtype
                )
            )
    return {
        "forward": forward,
        "grads": {name: _nd.observe(leaf.grad, True) for name, leaf in leaves.items()},
    }
