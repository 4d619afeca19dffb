"""Storage types, gradients and inference, where MXNet's sparse programs lean on them.

A case is a line of code on `F`, which is nd or sym, and its arrays. "front" says how it runs:
nd      the value of the code
graph   as a symbol under simple_bind: its outputs, and the gradients of x and w
shapes  the code is a symbol's infer_shape_partial() or another plain value
"""

import numpy as np

from . import _nd
from ._nd import call, csr, dims, holey, integer, pick, signed, uniform, whole

PEER = "legacy"

STYPES = ("default", "row_sparse", "csr")
WITH_SCALAR = "plus minus equal not_equal greater greater_equal lesser lesser_equal"


def stored(dense, stype):
    if stype == "row_sparse":
        return _nd.row_sparse(dense, np.flatnonzero(dense.any(1)))
    return csr(dense) if stype == "csr" else dense


def matrix(rng, stype, shape=None):
    return stored(holey(rng, shape or dims(rng, 2, 2, low=3)), stype)


def values(rng):
    for stype in STYPES[1:]:
        shape = dims(rng, 2, 2, low=3)
        pair = {name: matrix(rng, stype, shape) for name in "xw"}
        for name in ("maximum", "minimum", "hypot"):
            yield name, f"F._internal._{name}(x, w)", pair
        for name in WITH_SCALAR.split():
            code = f"[F._internal._{name}_scalar(x, scalar=k) for k in (-0.5, 0, 0.5, -0.5)]"
            yield "scalar", code, {"x": pair["x"]}
        yield "quadratic", "[F.contrib.quadratic(x, a=2, b=-1, c=k) for k in (0, 1, 0)]", pair
        for name in ("plus", "minus"):
            yield "scatter", f"F._internal._scatter_{name}_scalar(x, scalar=1.5)", pair
        for other in STYPES:
            arrays = {"x": pair["x"], "w": matrix(rng, other, shape)}
            yield "like_rhs", "F._internal._identity_with_attr_like_rhs(x, w)", arrays
            yield "scatter", "F._internal._scatter_elemwise_div(x, w)", arrays
    x = {"x": matrix(rng, "csr")}
    for mode in ("clip", "wrap", "raise"):
        ids = whole(rng, 6, *((0, 2) if mode == "raise" else (-4, 8)))
        yield "take", f"F.take(x, i, mode={mode!r})", {**x, "i": ids}
    yield "getnnz", "[F.contrib.getnnz(x), F.contrib.getnnz(x, axis=1)]", x
    for left in STYPES:
        for right in STYPES:
            square = {"x": matrix(rng, left, (4, 4)), "w": matrix(rng, right, (4, 4))}
            for flags in np.ndindex(2, 2):
                options = dict(zip(("transpose_a", "transpose_b"), map(bool, flags)))
                yield "dot", call("F.dot", "x", "w", **options), square
            code = call("F.dot", "x", "w", transpose_b=True, forward_stype=pick(rng, *STYPES[1:]))
            yield "dot/asked", code, square
    dense = {"x": uniform(rng, (3, 6)), "i": whole(rng, 3, 0, 5, "int32")}
    for code in (
        "[F.amp_cast(x, dtype='float16'), F.amp_cast(i, dtype='float16')]",
        "F.amp_multicast(x, x[0], num_outputs=2)",
        "[F.multi_all_finite(x, x[0] / k, num_arrays=2) for k in (0, 1)]",
        "F.multi_all_finite(x, num_arrays=1, init_output=False, out=F.zeros(1))",
        "F.split_v2(x, (1, 4), axis=1) + x.split_v2(3, squeeze_axis=True)",
        "y = x.expand_dims(1, inplace=True).flatten(inplace=True); y[0] = 7; x",
        "y = x[:1].squeeze(inplace=True); y[:] = 7; z = x.flatten(); z[:] = 8; x",
        "[F.smooth_l1(x), F.arange(0.5, 8, 2.5, dtype='int32'), F.array(['1.5', '2e3'])]",
        "F.contrib.rand_zipfian(i, 20, 50)[1]",
    ):
        yield "dense", code, dense


def graphs(rng):
    table = {"w": matrix(rng, "row_sparse")}
    for options in ({"axis": 0}, {"axis": 1}):
        yield "square_sum", call("F._internal._square_sum", "w", **options), table
    shape = (integer(rng, 6, 9), 3)
    factors = {
        "d": matrix(rng, "csr", (2, shape[0])),
        "w": stored(signed(rng, shape), "row_sparse"),
    }
    yield "square_sum", "F.dot(d, F._internal._square_sum(w, axis=1, keepdims=True))", factors
    lookup = {"i": whole(rng, (2, 2), 0, shape[0] - 1), "w": factors["w"]}
    code = call("F.contrib.SparseEmbedding", "i", "w", input_dim=shape[0], output_dim=3)
    yield "SparseEmbedding", code, lookup
    scaled = {"d": matrix(rng, "row_sparse", shape), "w": signed(rng, shape)}
    yield "dense_weight", "(d * w).sum(axis=1)", scaled
    for stype in STYPES[1:]:
        for name in ("rsqrt", "rcbrt", "log", "reciprocal"):
            holes = stored(abs(holey(rng, shape)), stype)
            yield "missing_rows", f"F.{name}(x)", {"x": holes}
    x = {"x": np.array([[np.nan, 0, -1, 1, 2]], "float32")}
    for code in ("F.relu(x)", "F.clip(x, -1, 1)", "F.MAERegressionOutput(x, F.ones((1, 5)))"):
        yield "nan", code, x
    x = {"x": uniform(rng, (4, 6))}
    for code in (
        "parts = F.split_v2(x, (1, 4), axis=1); F.concat(parts[2], parts[0] * 2)",
        "parts = x.split_v2(2); parts[0] * parts[1]",
        "F.amp_cast(x, dtype='float32')",
        "F.contrib.quadratic(x, a=2, b=-1, c=3)",
        "x * (F.ones((0, 6)) + F.zeros((4, 0)))",
        "F.concat(x, F.full((0, 2), 3, ctx=mx.cpu()))",
    ):
        yield "dense", code, x


def shapes(rng):
    n, side = integer(rng, 2, 9), integer(rng, 5, 9)
    layer = "F.var('a', shape=(0, 2, 0, 0)), num_filter=3, kernel=(3, 2), pad=(2, 1), dilate=(1, 2)"
    for net in (
        f"F.Convolution({layer}) + F.var('c', shape={(n, 3, side, 6)})",
        f"F.FullyConnected(F.zeros((0, 3)), num_hidden=2) + F.var('c', shape={(n, 2)})",
        f"F.expand_dims(F.var('a'), axis=1) + F.var('c', shape={(n, 1, side)})",
        f"F.cumsum(F.var('a'), axis=1) + F.var('c', shape={(n, side)})",
        f"F.pick(F.var('a', shape={(n, side)}), F.var('i'))",
        f"F.split_v2(F.var('a', shape=(0, 6)), 2, axis=1)[0] + F.var('c', shape={(n, 3)})",
        f"F.split_v2(F.var('a', shape=(0, 6)), (2,), axis=1)[0] + F.var('c', shape={(n, 2)})",
        f"F.random.randn({n}, {side})",
        f"F.pick(F.var('a', shape={(0, n, side)}), F.var('i', shape={(0, n)}))",
    ):
        yield "partial", f"({net}).infer_shape_partial()"
    for shape in ((-1, n), (0, n), (), None):
        yield "np_shape", f"F.sin(F.var('a', shape={shape})).infer_shape_partial()"
    yield "np_shape", f"(F.var('a', shape=(-1, 0)) + F.zeros(({n}, -1))).infer_shape()"
    yield "attributes", "F.relu(F.var('a', lr_mult=2), wd_mult=3, name='b').attr_dict()"
    yield "names", "F.contrib.SparseEmbedding(F.var('a'), input_dim=3, output_dim=2).list_inputs()"
    text = "F.sin(F.var('a'), name='b').tojson().replace('sin', '_sparse_sin')"
    yield "aliases", f"F.load_json({text}).infer_shape(a=({n},))"


def named_cases(rng):
    for front, group in (("nd", values), ("graph", graphs)):
        for name, code, inputs in group(rng):
            yield f"{front}/{name}", {"front": front, "code": code, "inputs": inputs}
    for name, code in shapes(rng):
        yield name, {"front": "shapes", "code": code, "np_shape": name == "np_shape"}


def cases(rng):
    return _nd.numbered(named_cases(rng))


def run(case, peer):
    mx = _nd.library(peer)
    if case["front"] == "shapes":
        with mx.name.NameManager(), mx.np_shape(case["np_shape"]):
            return {"value": _nd.evaluate(mx, case["code"], {"F": mx.sym})}
    arrays = {name: _nd.load(mx, spec) for name, spec in case["inputs"].items()}
    if case["front"] == "nd":
        return {"value": _nd.observe(_nd.evaluate(mx, case["code"], {"F": mx.nd, **arrays}))}
    variables = {name: mx.sym.var(name, stype=array.stype) for name, array in arrays.items()}
    net = _nd.evaluate(mx, case["code"], {"F": mx.sym, **variables})
    wanted = {name: "write" if name in "xw" else "null" for name in arrays}
    executor = net.simple_bind(mx.cpu(), wanted, **{n: a.shape for n, a in arrays.items()})
    for name, array in arrays.items():
        array.copyto(executor.arg_dict[name])
    (out,) = executor.forward(is_train=True)
    executor.backward(mx.nd.array(1 + np.arange(out.size).reshape(out.shape), dtype=out.dtype))
    grads = {n: _nd.observe(executor.grad_dict[n], True) for n in arrays if wanted[n] == "write"}
    return {"value": _nd.observe(out), "grads": grads}
