"""NDArray, dense and sparse. A case is a line of code and the arrays that it names.

Each group below yields (name, code, inputs). "indices" asks for a sparse result's stored rows or
columns as well; it is off where they are an accident of MXNet's kernels.
"""

import re

import numpy as np

from . import _nd
from ._nd import call, chance, dims, integer, number, pick, signed, some, uniform, whole

PEER = "legacy"

DTYPES = ["float16", "float32", "float64", "int8", "uint8", "int32", "int64"]
WIDE = ["float32", "float32", "float64", "int32", "int64"]


def anything(rng, shape, dtype=None):
    dtype = dtype or pick(rng, *WIDE)
    return uniform(rng, shape, dtype=dtype) if "float" in dtype else whole(rng, shape, -9, 9, dtype)


def quarters(rng, shape):
    """Non-zero multiples of a quarter: they tie often, and their remainders are exact."""
    return np.rint(signed(rng, shape, 1, 10)) / np.float32(4)


def any_axis(rng, shape):
    return integer(rng, -len(shape), len(shape) - 1)


def broadcastable(rng, shape):
    return tuple(pick(rng, 1, size, size) for size in shape[integer(rng, 0, len(shape) - 1) :])


def span(rng, size):
    start = integer(rng, 0, size - 1)
    return start, integer(rng, start + 1, size)


def slice_text(rng, size):
    start, stop = span(rng, size)
    plain = [f"{start}:{stop}", f"{start}:", f":{stop}", ":", f"{start - size}:{size + 3}"]
    return pick(rng, *plain, f"{start}::2", "::-1", f"{stop - 1}::-2")


def basic_key(rng, shape):
    sizes = shape[: max(integer(rng, 1, len(shape)), integer(rng, 1, len(shape)))]
    parts = [
        slice_text(rng, n) if chance(rng, 0.7) else str(integer(rng, -n, n - 1)) for n in sizes
    ]
    return ", ".join(parts)


def creation(rng):
    for dtype in ("float64", "int64", "float16"):
        rows = whole(rng, dims(rng, 1, 2, high=3), 0, 9).tolist()
        yield "array/from_numpy", f"nd.array(np.array({rows}, {dtype!r}))", {}
    yield "array/from_list", f"nd.array({whole(rng, dims(rng), -9, 9, 'int64').tolist()})", {}
    yield "array/dtype", call("nd.array", str(rows), dtype=pick(rng, *DTYPES)), {}
    yield "array/numpy_dtype", f"nd.array({rows}, ctx=mx.cpu(), dtype=np.{pick(rng, *DTYPES)})", {}
    x = {"x": anything(rng, dims(rng, low=2), pick(rng, "float64", "int32"))}
    yield "array/from_ndarray", "y = nd.array(x); x[:] = 0; y", x
    yield "array/copies", f"a = np.array({rows}, 'float32'); x = nd.array(a); a[:] = -1; x", {}
    yield "asnumpy/copies", "x.asnumpy()[:] = 0; x", x
    yield "attributes", "x.shape, x.size, x.ndim, len(x), np.dtype(x.dtype).name, str(x.context)", x
    yield "asscalar", "x.max().asscalar()", x
    yield "iteration", "list(x)", x
    yield "zeros_like", "nd.zeros_like(x)", x
    yield "ones_like", "nd.ones_like(x)", x
    for options in ({}, {"dtype": pick(rng, *DTYPES)}):
        shape = str(pick(rng, dims(rng), integer(rng, 1, 9)))
        yield "zeros", call("nd.zeros", shape, **options), {}
        yield "ones", call("nd.ones", shape, **options), {}
        yield "full", call("nd.full", shape, str(integer(rng, 2, 99)), **options), {}
    start = integer(rng, -5, 5)
    yield "arange", f"nd.arange({integer(rng, 1, 9)})", {}
    yield (
        "arange",
        f"nd.arange({start}, {start + integer(rng, 1, 5)}, {pick(rng, 0.25, 0.5, 1.5)})",
        {},
    )
    yield (
        "arange",
        f"nd.arange({start}, {start - 5}, -2, repeat={integer(rng, 2, 3)}, dtype='int32')",
        {},
    )
    yield "eye", call("nd.eye", *map(str, dims(rng, 2, 2, low=2)), k=integer(rng, -1, 1)), {}


def indexing(rng):
    for _ in range(18):
        x = anything(rng, dims(rng, 1, 3, low=3))
        yield "getitem/basic", f"x[{basic_key(rng, x.shape)}]", {"x": x}
    for _ in range(8):
        x = anything(rng, dims(rng, low=2))
        yield (
            "setitem/scalar",
            f"x[{basic_key(rng, x.shape)}] = {integer(rng, 10, 99)}; x",
            {"x": x},
        )
    for _ in range(6):
        x, y = uniform(rng, (2, *dims(rng, 2, 3, low=2)))
        key = basic_key(rng, x.shape)
        yield "setitem/array", f"x[{key}] = y[{key}]; x", {"x": x, "y": y}

    x = uniform(rng, dims(rng, 3, 3, low=3))
    rows, columns = (rng.permutation(size)[:2].tolist() for size in x.shape[:2])
    inputs = {
        "x": x,
        "i": whole(rng, dims(rng, 1, 2), 0, len(x) - 1),
        "v": uniform(rng, x.shape[2]),
    }
    for key in (
        f"..., {integer(rng, 0, 2)}",
        "None",
        f"{rows[0]}, None, 1:",
        f"{rows[0]}, {columns[0]}, -1",
    ):
        yield "getitem/basic", f"x[{key}]", inputs
    for key in (
        rows + rows,
        "i",
        f"np.array({rows})",
        f"{rows}, {columns}",
        f":, {columns}",
        f"{rows}, :, -1",
    ):
        yield "getitem/advanced", f"x[{key}]", inputs
    for target in (f"x[{rows}]", f"x[{rows}, {columns}]", f"x[:, {columns[0]}]", "x[:]"):
        yield "setitem/broadcast", f"{target} = v; x", inputs
    yield "setitem/numpy", f"x[{rows[0]}] = np.arange({x.shape[2]}); x", inputs
    yield "setitem/list", f"x[{rows[0]}, {columns[0]}] = {list(range(x.shape[2]))}; x", inputs
    yield "setitem/augmented", f"x[:, {columns[0]}] += v; x[{rows[0]}] *= 3; x", inputs


def views(rng):
    """Writes through the derived array, then through the original, and shows both."""
    rows, columns = dims(rng, 2, 2, low=3)
    row, (start, stop) = integer(rng, 0, rows - 1), span(rng, rows)
    derived = {
        "getitem": [
            f"x[{row}]",
            f"x[{start}:{stop}]",
            f"x[{row}, 1:]",
            "x[:, 1]",
            "x[::2]",
            f"x[[{row}]]",
        ],
        "reshape": [
            f"x.reshape(({columns}, {rows}))",
            f"x.reshape(-1)[2:{columns + 2}]",
            "nd.reshape(x, (-1,))",
        ],
        "transpose": ["x.T"],
        "detach": ["x.detach()"],
        "copy": ["x.copy()"],
        "astype": ["x.astype('float32')", "x.astype('float32', copy=False)"],
        "as_in_context": ["x.as_in_context(mx.cpu())"],
    }
    for name, expressions in derived.items():
        for expression in expressions:
            code = f"y = {expression}; y[:] = {integer(rng, 5, 9)}; x *= 2; x, y"
            yield name + "/sharing", code, {"x": uniform(rng, (rows, columns))}
    x, y = uniform(rng, (2, rows, columns))
    yield "copyto", "z = x.copyto(y); x[:] = 0; y, z is y", {"x": x, "y": y}
    yield (
        "elemwise_add/out",
        "v = y[1]; z = nd.elemwise_add(x, y, out=y); v, z is y",
        {"x": x, "y": y},
    )


def arithmetic(rng):
    symbols = {
        "add": "+",
        "sub": "-",
        "mul": "*",
        "div": "/",
        "mod": "%",
        "equal": "==",
        "not_equal": "!=",
    }
    symbols.update(greater=">", greater_equal=">=", lesser="<", lesser_equal="<=")
    for name, symbol in symbols.items():
        shape = dims(rng, low=2)
        pair = {"x": quarters(rng, shape), "y": quarters(rng, broadcastable(rng, shape))}
        scalar = float(pick(rng, *pair["x"].flat))
        forms = [f"x {symbol} y", f"y {symbol} x", f"nd.broadcast_{name}(x, y)"]
        yield f"broadcast_{name}", ", ".join(forms), pair
        yield f"{name}/scalar", f"x {symbol} {scalar}, {scalar} {symbol} x", {"x": pair["x"]}
        if symbol in "+-*/":
            yield f"{name}/inplace", f"v = x[0]; x {symbol}= y; x {symbol}= {scalar}; x, v", pair
            yield f"elemwise_{name}", f"nd.elemwise_{name}(x, y)", {**pair, "y": signed(rng, shape)}
        if symbol in "+*/%>":
            x, y = np.rint(signed(rng, (2, *shape), 1, 9)).astype(pick(rng, "int32", "int64"))
            yield (
                f"{name}/integer",
                f"x {symbol} y, x {symbol} {integer(rng, 2, 4) + 0.5}",
                {"x": x, "y": y},
            )
    shape = dims(rng, low=2)
    pair = {"x": uniform(rng, shape, 0.3, 2), "y": uniform(rng, broadcastable(rng, shape))}
    yield "power", f"x ** y, x ** {number(rng, 0.5, 3)}, {number(rng, 0.5, 3)} ** y, y ** 2", pair
    yield "negative", "-y, abs(y)", pair
    for name in ("maximum", "minimum"):
        yield (
            name,
            f"nd.{name}(x, y), nd.{name}(y, {number(rng, 0.1, 1)}), nd.broadcast_{name}(y, x)",
            pair,
        )
    yield "add_n", "nd.add_n(x, x * x, -2 * x)", pair
    yield "broadcast_to", f"y.broadcast_to({shape})", pair
    for dtype in ("float16", "float64"):
        x, y = whole(rng, (2, *shape), -9, 9, dtype)
        yield f"mul/{dtype}", "x * y + 0.5, x > y", {"x": x, "y": y}
    for name in ("round", "rint", "floor", "ceil", "trunc", "sign"):
        x = quarters(rng, dims(rng, 2, 2, low=3))
        yield name, f"nd.{name}(x)", {"x": x + np.float32(0.125) if name == "rint" else x}


def reductions(rng):
    for name in ("sum", "mean", "prod", "max", "min"):
        for form in ("all", "axis", "axes", "exclude", "exclude"):
            dtype = pick(rng, "float32", "float32", "float64")
            x = signed(rng, dims(rng, 2, 4, low=2, high=3), 0.5, 1.5, dtype)
            axes = rng.permutation(x.ndim)[: integer(rng, 1, x.ndim - 1)].tolist()
            options = some(rng, keepdims=chance(rng, 0.7))
            if form != "all":
                options["axis"] = any_axis(rng, x.shape) if form == "axis" else tuple(axes)
            if form == "exclude":
                options["exclude"] = True
            code = (
                call(f"nd.{name}", "x", **options) if chance(rng) else call(f"x.{name}", **options)
            )
            yield f"{name}/{form}", code, {"x": x}
    yield "sum/integer", "x.sum(axis=0), x.sum()", {"x": anything(rng, dims(rng, 2, 3), "int32")}
    for name in ("argmax", "argmin") * 2:
        x = whole(rng, dims(rng, low=2), 0, 3)  # with ties: the first one wins
        yield (
            name,
            call(f"nd.{name}", "x", axis=any_axis(rng, x.shape), **some(rng, keepdims=True)),
            {"x": x},
        )
    x = uniform(rng, dims(rng, 2, 3, low=2))
    yield "norm", "x.norm()", {"x": x}
    for order in (1, 2):
        yield (
            "norm",
            call("nd.norm", "x", ord=order, axis=any_axis(rng, x.shape), keepdims=chance(rng)),
            {"x": x},
        )


def reshaping(rng):
    """Never a -1 to infer after a -2 or a -4: MXNet puts its value on the wrong axis."""
    a, b, c, d = shape = (pick(rng, 4, 6), *rng.permutation([2, 3, pick(rng, 1, 5)]).tolist())
    targets = [(b, -1), (-1,), (0, -1), (0, 0, c * d), (-1, 0, d), (-2,), (0, -2, 1), (-3, -2)]
    targets += [(-3, -3), (0, -3, 0), (-4, 2, -1, -2), (-4, -1, 2, -3, 0), (a, -4, 1, b, -2)]
    for target in targets:
        code = pick(rng, f"nd.reshape(x, shape={target})", f"x.reshape({target})")
        yield "reshape", code, {"x": whole(rng, shape, -99, 99, pick(rng, *WIDE))}
    for target in [(-1, 0), (-2, -3)]:
        yield (
            "reshape/reverse",
            f"nd.reshape(x, {target}, reverse=True)",
            {"x": anything(rng, shape)},
        )
    yield "reshape", f"x.reshape({d}, -1, {a})", {"x": anything(rng, shape)}


def rearranging(rng):
    for _ in range(2):
        x, y = anything(rng, (2, *dims(rng, 2, 4, low=2, high=3)))
        pair, axis = {"x": x, "y": y}, any_axis(rng, x.shape)
        order, size = tuple(rng.permutation(x.ndim).tolist()), x.shape[axis]
        yield "transpose", f"nd.transpose(x, axes={order}), x.transpose(), x.T", {"x": x}
        yield "swapaxes", f"nd.swapaxes(x, {order[0]}, {order[1]})", {"x": x}
        yield (
            "expand_dims",
            f"nd.expand_dims(x, axis={integer(rng, -x.ndim - 1, x.ndim)})",
            {"x": x},
        )
        yield "concat", f"nd.concat(x, y, x, dim={axis}), nd.concat(x, y)", pair
        yield "stack", call("nd.stack", "x", "y", **some(rng, axis=axis)), pair
        yield (
            "split",
            call("nd.split", "x", num_outputs=size, axis=axis, squeeze_axis=chance(rng)),
            {"x": x},
        )
        begin, end = zip(*[span(rng, n) for n in x.shape[: integer(rng, 1, x.ndim)]])
        yield "slice", call("nd.slice", "x", begin=begin, end=end), {"x": x}
        start, stop = span(rng, size)
        code = call(
            "nd.slice_axis",
            "x",
            axis=axis,
            begin=pick(rng, start, start - size),
            end=pick(rng, stop, None),
        )
        yield "slice_axis", code, {"x": x}
    x = {"x": anything(rng, (integer(rng, 2, 5), 2 * integer(rng, 1, 3), 1))}
    yield "split", "nd.split(x, num_outputs=2), nd.split(x, num_outputs=1)", x
    yield (
        "slice",
        f"nd.slice(x, begin=(None, 0), end=(None, None), step=(-1, {integer(rng, 2, 3)}))",
        x,
    )
    yield "flatten", "nd.flatten(x), x[0, :, 0].flatten()", x
    yield "squeeze", "nd.squeeze(x), nd.squeeze(x[:1], axis=0), nd.squeeze(x[:1, :1])", x
    yield "tile", f"nd.tile(x, reps={dims(rng, 1, 4, high=2)})", x
    yield "repeat", f"nd.repeat(x, repeats={integer(rng, 2, 3)}, axis={integer(rng, 0, 2)})", x
    yield "flip", f"nd.flip(x, axis={integer(rng, 0, 1)})", x


def selecting(rng):
    for mode in ({}, {}, {"mode": "clip"}, {"mode": "wrap"}):  # indices run beyond both ends
        x = uniform(rng, dims(rng, 2, 3, low=2))
        i = whole(rng, dims(rng, 1, 2, low=2, high=3), -3, 7, pick(rng, "float32", "int32"))
        yield (
            "take",
            call("nd.take", "x", "i", **some(rng, axis=any_axis(rng, x.shape)), **mode),
            {"x": x, "i": i},
        )
        axis = any_axis(rng, x.shape)
        i = whole(rng, x.sum(axis).shape, -1, x.shape[axis])
        yield (
            "pick",
            call("nd.pick", "x", "i", axis=axis, **some(rng, keepdims=True), **mode),
            {"x": x, "i": i},
        )
    for _ in range(3):
        depth = integer(rng, 2, 6)
        options = some(rng, on_value=integer(rng, 2, 9), off_value=-1, dtype=pick(rng, *WIDE))
        i = whole(rng, dims(rng, 1, 2), -1, depth, pick(rng, "float32", "int32"))
        yield "one_hot", call("nd.one_hot", "i", str(depth), **options), {"i": i}
    for ndim in (1, 3, 3):
        x, y = anything(rng, (2, *dims(rng, 3, 3, low=2, high=4)))
        yield "where", "nd.where(c, x, y)", {"c": whole(rng, x.shape[:ndim], -1, 1), "x": x, "y": y}
    low, high = -number(rng, 0.2, 1.5), number(rng, 0.2, 1.5)
    yield "clip", f"nd.clip(x, {low}, {high})", {"x": uniform(rng, dims(rng, low=2))}
    yield (
        "clip",
        f"x.clip(a_min=-2, a_max={integer(rng, 0, 5)})",
        {"x": anything(rng, dims(rng), "int32")},
    )
    for dtype in ("float16", "float64", "int8", "uint8", "int32"):
        x = quarters(rng, dims(rng, low=2)) * np.float32(7)
        code = f"nd.cast(x, dtype={dtype!r}), x.astype(np.{dtype})"
        yield "cast", code, {"x": np.abs(x) if dtype == "uint8" else x}


def products(rng):
    for left in (False, True):
        for right in (False, True):
            n, k, m, batch = dims(rng, 4, 4)
            x, y = uniform(rng, (batch, n, k)), uniform(rng, (batch, k, m))
            x, y = x.swapaxes(1, 2) if left else x, y.swapaxes(1, 2) if right else y
            flags = {key: True for key, on in (("transpose_a", left), ("transpose_b", right)) if on}
            yield "dot", call("nd.dot", "x", "y", **flags), {"x": x[0], "y": y[0]}
            yield "batch_dot", call("nd.batch_dot", "x", "y", **flags), {"x": x, "y": y}
    n, k, m = dims(rng, 3, 3, low=2)
    for left, right in [((k,), (k,)), ((n, k), (k,)), ((2, n, k), (k, m, 3))]:
        dtype = pick(rng, "float32", "float64")
        yield (
            "dot",
            "nd.dot(x, y)",
            {"x": anything(rng, left, dtype), "y": anything(rng, right, dtype)},
        )


def sparse_operands(rng):
    """Two row_sparse (r, s), two csr (c, e) and a dense (d) matrix of one shape."""
    shape = (integer(rng, 4, 7), integer(rng, 3, 6))
    r, s = (_nd.row_sparse(signed(rng, shape), _nd.subset(rng, shape[0])) for _ in range(2))
    c, e = (_nd.csr(_nd.holey(rng, shape)) for _ in range(2))
    return {"r": r, "s": s, "c": c, "e": e, "d": signed(rng, shape)}


def sparse_structure(rng):
    for stype, maker in (("csr", "csr_matrix"), ("row_sparse", "row_sparse_array")):
        for dtype in ("float32", "float64"):
            x = {"x": _nd.holey(rng, dims(rng, 2, 2, low=3, high=6), dtype)}
            yield (
                f"tostype/{stype}",
                f"y = x.tostype({stype!r}); y, y.data, y.tostype('default')",
                x,
            )
            yield f"{maker}/from_dense", f"nd.sparse.{maker}({pick(rng, 'x', 'x.asnumpy()')})", x
        yield f"cast_storage/{stype}", f"nd.cast_storage(x, stype={stype!r})", x
        options = some(rng, dtype=pick(rng, "float64", "int32"))
        yield (
            f"zeros/{stype}",
            call("nd.sparse.zeros", repr(stype), str(dims(rng, 2, 2)), **options),
            {},
        )
    for options in ({}, {"dtype": "float64"}):
        c = _nd.csr(np.rint(10 * _nd.holey(rng, dims(rng, 2, 2, low=3))))
        parts = tuple(c[key].tolist() for key in ("data", "indices", "indptr"))
        code = call("nd.sparse.csr_matrix", str(parts), shape=tuple(c["shape"]), **options)
        yield "csr_matrix", f"y = {code}; y, y.data, y.indices, y.indptr", {}
        dense = whole(rng, dims(rng, 2, 3, low=2, high=4), 0, 2)
        r = _nd.row_sparse(dense, _nd.subset(rng, len(dense)))
        parts = (r["data"].tolist(), r["indices"].tolist())
        code = call(
            "nd.sparse.row_sparse_array", str(parts), **some(rng, shape=dense.shape), **options
        )
        yield "row_sparse_array", f"y = {code}; y, y.data, y.indices", {}
    for _ in range(3):
        r = sparse_operands(rng)["r"]
        stored = r["indices"][_nd.subset(rng, len(r["indices"]))]
        yield (
            "retain",
            "nd.sparse.retain(r, i)",
            {"r": r, "i": stored.astype(pick(rng, "int64", "float32"))},
        )
    start, stop = span(rng, 3)
    for name, code in [
        ("getitem/csr", f"c[{start}:{stop}], c[{start}]"),
        ("astype/sparse", "r.astype('float64'), c.astype('float64')"),
        ("copy/sparse", "y = r.copy(); r *= 2; y, r, c.copy()"),
        ("copyto/sparse", "r.copyto(d), r.copyto(s)"),
        ("setitem/row_sparse", "r[:] = s; s[:] = d; r, s"),
        ("add/row_sparse", "r + s"),
        ("dot/csr_transposed", "nd.dot(c, d, transpose_a=True)"),
        ("dot/csr_transposed", "nd.sparse.dot(c, d[:, :1], transpose_a=True)"),
        ("dot/csr", "nd.dot(c, d.T)"),
        ("dot/csr", "nd.sparse.dot(c, d.T.tostype('row_sparse'))"),
    ]:
        yield name, code, sparse_operands(rng)


def sparse_results(rng):
    """Which storage type comes out of which."""
    k = number(rng, 0.3, 3)
    for name, code in [
        ("add", "r + d, d + r, c + d, r + c"),
        ("add", "c + e"),
        ("add", f"r + {k}, c + {k}"),
        ("add", "r += s; d += s; r, d"),
        ("sub", "r - s, c - e, d - r"),
        ("mul", "r * s, c * e"),
        ("mul", f"r * {k}, {k} * c"),
        ("div", f"r / {k}, c / {k}, r / d"),
        ("elemwise_add", "nd.elemwise_add(r, s), nd.elemwise_add(c, e), nd.elemwise_add(d, c)"),
        ("elemwise_mul", "nd.elemwise_mul(r, d), nd.elemwise_mul(d, r), nd.elemwise_mul(c, d)"),
        ("broadcast_mul", "nd.broadcast_mul(c, d[:1])"),
        ("add_n", "nd.add_n(r, s, r), nd.add_n(r, d)"),
        ("negative", "-r, -c"),
        ("abs", "nd.abs(r), nd.abs(c), nd.sqrt(nd.abs(r))"),
        ("square", "nd.square(r), nd.square(c)"),
        ("sign", "nd.sign(r), nd.sign(c)"),
        ("relu", "nd.relu(r), nd.tanh(c)"),
        ("exp", "nd.exp(r), nd.sigmoid(c)"),
        ("clip", f"nd.clip(r, -{k}, 1), nd.clip(c, -1, {k})"),
        ("zeros_like", "nd.zeros_like(r), nd.zeros_like(c)"),
        (
            "sum",
            f"nd.sum(c, axis={integer(rng, 0, 1)}), "
            f"nd.mean(c, axis={integer(rng, 0, 1)}), nd.sum(r)",
        ),
        ("norm", "nd.norm(r), nd.norm(c)"),
        ("concat", "nd.concat(c, e, dim=0), nd.concat(c, e, dim=1)"),
        ("transpose", "nd.transpose(c), nd.transpose(r)"),
        ("retain", f"nd.sparse.retain(r, nd.array({_nd.subset(rng, 3)}))"),
    ]:
        yield name + "/stype", code, sparse_operands(rng)


GROUPS = [
    creation,
    indexing,
    views,
    arithmetic,
    reductions,
    reshaping,
    rearranging,
    selecting,
    products,
]


def named_cases(rng):
    for group in [*GROUPS, sparse_structure, sparse_results]:
        for name, code, inputs in group(rng):
            used = {key: value for key, value in inputs.items() if re.search(rf"\b{key}\b", code)}
            yield (
                name,
                {"code": code, "inputs": used, "indices": group is sparse_structure, "atol": 1e-5},
            )


def cases(rng):
    return _nd.numbered(named_cases(rng))


def run(case, peer):
    mx = _nd.library(peer)
    arrays = {name: _nd.load(mx, spec) for name, spec in case["inputs"].items()}
    return {"value": _nd.observe(_nd.evaluate(mx, case["code"], arrays), case["indices"])}
