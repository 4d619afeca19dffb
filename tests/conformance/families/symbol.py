"""The symbol front: composition, inference, executors, update ops in graphs, and JSON."""

import json
import re
import warnings

import numpy as np

from . import _sym
from ._sym import bound, coin, dims, indices, node, normal, number, pick, size

PEER = "legacy"

UNARY = ["tanh", "sigmoid", "relu", "negative", "square", "abs", "sin", "identity", "softsign"]
BINARY = ["elemwise_add", "elemwise_sub", "elemwise_mul"]
BROADCAST = ["broadcast_add", "broadcast_sub", "broadcast_mul", "broadcast_maximum"]
ACTIVATIONS = ["relu", "tanh", "sigmoid", "softrelu", "softsign"]
LOSSES = [
    "SoftmaxOutput",
    "LinearRegressionOutput",
    "LogisticRegressionOutput",
    "MAERegressionOutput",
]
STATES = {
    "signsgd_update": [],
    "signum_update": ["mom"],
    "sgd_mom_update": ["mom"],
    "adam_update": ["mean", "var"],
}


# Graphs


def distinct(rng, count):
    """Sizes that differ, so that mixing up two axes shows."""
    return (2 + rng.permutation(5)[:count]).tolist()


def mlp(rng, width=None, loss=None):
    """Dense layers from "data" to the node "top", and then perhaps a loss named "out"."""
    graph, last = [], "data"
    for i in range(size(rng, 1, 3)):
        dense = pick(rng, ["fc", "dense", "layer"]) + str(i)
        graph += [
            node(dense, "FullyConnected", last, num_hidden=size(rng), no_bias=coin(rng)),
            node(f"act{i}", "Activation", dense, act_type=pick(rng, ACTIVATIONS)),
        ]
        last = f"act{i}"
    graph.append(node("top", "FullyConnected", last, num_hidden=width or size(rng)))
    return graph + ([node("out", loss, "top")] if loss else [])


def grow(rng, name, a, b, shape, kinds):
    """Nodes that end in name and keep the shape that a and b share."""
    kind, axis, inner = pick(rng, kinds), size(rng, 0, len(shape) - 1), name + "i"
    if kind == "unary":
        return [node(name, pick(rng, UNARY), a)]
    if kind == "binary":
        return [node(name, pick(rng, BINARY), a, b)]
    if kind == "scalar":
        operands = pick(rng, [(a, number(rng, 0.5, 2)), (number(rng, -2, 2), a)])
        return [node(name, pick(rng, "+-*"), *operands)]
    if kind == "add_n":
        return [node(name, "add_n", a, b, a)]
    if kind == "stop":
        return [node(inner, "BlockGrad", a), node(name, "elemwise_mul", inner, b)]
    if kind == "softmax":
        return [node(name, pick(rng, ["softmax", "log_softmax"]), a, axis=axis)]
    if kind == "reduce":
        return [
            node(inner, pick(rng, ["sum", "mean"]), a, axis=axis, keepdims=True),
            node(name, pick(rng, BROADCAST), b, inner),
        ]
    if kind == "view":
        return [
            node(inner, "reshape", a, shape=[-1]),
            node(inner + "t", "tanh", inner),
            node(name, "reshape", inner + "t", shape=shape),
        ]
    if kind == "dense":
        return [node(name, "FullyConnected", a, num_hidden=shape[-1], flatten=False)]
    if kind == "dot":
        return [node(name, "dot", a, f"tied{shape[-1]}_weight", transpose_b=coin(rng))]
    return [
        node(inner, "concat", a, b, dim=axis),
        node(inner + "t", "sin", inner),
        node(inner + "s", "split", inner + "t", num_outputs=2, axis=axis),
        node(name, pick(rng, BINARY), inner + "s:1", pick(rng, [inner + "s:0", a])),
    ]


POINTWISE = ["unary", "unary", "binary", "binary", "add_n"]
NAMED = [*POINTWISE, "softmax", "reduce", "view", "dense", "dot", "split"]


def dag(rng, kinds, count):
    """A graph whose values have several readers, its outputs, and its input shapes."""
    shape, pool = dims(rng, size(rng, 2, 3)), ["x", "y", "z"]
    graph = []
    for i in range(count):
        graph += grow(rng, f"n{i}", pick(rng, pool[-3:]), pick(rng, pool), shape, kinds)
        pool.append(f"n{i}")
    used = {ref for item in graph for ref in item["inputs"]}
    outputs = [name for name in pool[3:] if name not in used or rng.random() < 0.15]
    shapes = dict.fromkeys(pool[:3], shape)
    shapes[f"tied{shape[-1]}_weight"] = shape[-1:] * 2
    return graph, outputs, {name: s for name, s in shapes.items() if name in used}


def largest(value):
    if isinstance(value, (dict, list)):
        return max(map(largest, value.values() if isinstance(value, dict) else value), default=0)
    return np.abs(value).max() if isinstance(value, np.ndarray) else 0


def eager_grads(mx, case, values, heads):
    """The gradients of the case's graph from mx.nd and autograd, with no executor."""
    arrays = _sym.to_nds(mx, values)
    for array in arrays.values():
        array.attach_grad()
    made, calls = dict(arrays), dict(_sym.OPERATORS, BlockGrad=mx.nd.NDArray.detach)
    with mx.autograd.record():
        for item in case["graph"]:
            name, op = item["name"], item["op"]
            refs = item["inputs"] + [k for k in (name + "_weight", name + "_bias") if k in values]
            call = calls.get(op) or getattr(mx.nd, op)
            made[name] = call(*[made.get(ref, ref) for ref in refs], **_sym.tuples(item["attrs"]))
            if op == "split":
                made.update({f"{name}:{i}": part for i, part in enumerate(made[name])})
        total = sum((made[k] * mx.nd.array(head)).sum() for k, head in zip(case["outputs"], heads))
    total.backward()
    return {name: array.grad.asnumpy() for name, array in arrays.items()}


def confirmed(case, result):
    """MXNet's executor gets some gradients wrong, above all with "add". Its autograd knows."""
    values, request = dict(case["args"]), case["grad_req"]
    held = dict.fromkeys(values, 0 if case["bind"] == "simple" else _sym.STALE)
    for step, seen in zip(case["steps"], result["steps"]):
        values.update(step.get("feed", {}))
        if "heads" not in step:
            continue
        for name, grad in eager_grads(_sym.library(peer=True), case, values, step["heads"]).items():
            req = request if isinstance(request, str) else request[name]
            held[name] = grad + (held[name] if req == "add" else 0)
            if req != "null" and not np.allclose(seen["grads"][name], held[name], 5e-5, 1e-5):
                return False
    return True


def dag_case(rng, case_id, kinds, **more):
    """Draws again while MXNet errs, or values are so large that rounding exceeds the tolerance."""
    while True:
        graph, outputs, shapes = dag(rng, kinds, size(rng, 6, 14))
        case = bound(rng, case_id, graph, shapes, outputs=outputs, atol=2e-4, **more)
        result = run(case, peer=True)
        if largest(result) < 60 and confirmed(case, result):
            return case


# Cases


def structure_cases(rng):
    for i, loss in enumerate(LOSSES):
        yield {"id": f"lists-mlp-{i}", "kind": "lists", "graph": mlp(rng, loss=loss)}
    for i in range(4):
        graph, outputs, _ = dag(rng, NAMED, size(rng, 4, 8))
        yield {"id": f"lists-dag-{i}", "kind": "lists", "graph": graph, "outputs": outputs}
    graph = [
        node("emb", "Embedding", "words", input_dim=size(rng), output_dim=size(rng)),
        node("parts", "split", "emb", num_outputs=size(rng), axis=1),
    ]
    yield {"id": "lists-split", "kind": "lists", "graph": graph}
    yield {
        "id": "lists-group",
        "kind": "lists",
        "graph": graph,
        "outputs": ["parts:1", "words", "emb"],
    }
    for i in range(3):
        graph, width = mlp(rng, loss="SoftmaxOutput"), size(rng)
        yield {
            "id": f"internals-{i}",
            "kind": "internals",
            "graph": graph,
            "cut": pick(rng, graph[:-1])["name"] + "_output",
            "shape": [size(rng), width],
        }
        inner = [
            node("pre", "FullyConnected", "raw", num_hidden=width),
            node("bent", pick(rng, UNARY[:3]), "pre"),
        ]
        yield {
            "id": f"compose-{i}",
            "kind": "compose",
            "graph": mlp(rng),
            "inner": inner,
            "shape": dims(rng, 2),
        }
    for i in range(3):
        tags = {
            "lr_mult": number(rng, 0.1, 3),
            "wd_mult": number(rng, 0.1, 3),
            "dtype": pick(rng, ["float16", "float32", "float64"]),
            "shape": dims(rng, 2),
        }
        graph = [
            node("data", "Variable", attr={"__note__": f"v{size(rng, 0, 99)}"}, **tags),
            node(
                "fc",
                "FullyConnected",
                "data",
                num_hidden=size(rng),
                no_bias=coin(rng),
                attr={"__stage__": str(size(rng))},
            ),
        ]
        yield {"id": f"attrs-{i}", "kind": "attrs", "graph": graph, "round_trip": i == 2}
    yield {"id": "auto-names", "kind": "auto_names", "width": size(rng)}


def shape_cases(rng):
    def case(name, graph, shapes, partial=False, **more):
        return dict(
            id="shape-" + name, kind="shapes", graph=graph, shapes=shapes, partial=partial, **more
        )

    for i in range(3):
        yield case(f"mlp-{i}", mlp(rng, loss=LOSSES[i]), {"data": dims(rng, i + 2)})
        graph, outputs, shapes = dag(rng, NAMED, 8)
        yield case(f"dag-{i}", graph, shapes, outputs=outputs)
        graph = [
            node("a", pick(rng, UNARY), "x"),
            node("b", pick(rng, BINARY), "a", "y"),
            node("c", "Activation", "b", act_type=pick(rng, ACTIVATIONS)),
            node("d", pick(rng, BINARY), "c", "z"),
        ]
        yield case(f"backward-chain-{i}", graph, {"z": dims(rng, i + 1)})
    n, k, m = distinct(rng, 3)
    code = pick(rng, [[0, -1], [-3, -2], [-4, 1, -1, -2], [-1, 0], [0, 0, -4, -1, 1]])
    graph = [
        node("r", "reshape", "x", shape=code),
        node("s", "sum", "r", axis=size(rng, -2, 1), keepdims=coin(rng)),
    ]
    yield case("reshape-codes", graph, {"x": [n, k, m]}, outputs=["r", "s"])
    graph = [
        node("e", "Embedding", "words", input_dim=k, output_dim=m),
        node("fc", "FullyConnected", "e", num_hidden=n, flatten=coin(rng)),
    ]
    yield case("embedding", graph, {"words": dims(rng, 2)})
    graph = [node("data", "Variable", shape=[n, k]), *mlp(rng)]
    yield case("from-variable", graph, {})
    dense = node("fc", "FullyConnected", "data", num_hidden=m)
    graph = [dense, node("sum", "elemwise_add", "fc", "state")]
    yield case("backward-sibling", graph, {"data": [n, k]})
    yield case("backward-batch", graph, {"data": [0, k], "state": [n, m]})
    graph = [
        node("h", "FullyConnected", "state", num_hidden=m),
        dense,
        node("gate", "elemwise_add", "h", "fc"),
        node("new", "elemwise_mul", "gate", "state"),
    ]
    yield case("backward-recurrent", graph, {"data": [n, k]})
    graph = [node("a", "tanh", "w"), node("fc", "FullyConnected", "data", "a", num_hidden=m)]
    yield case("backward-into-weight", graph, {"data": [n, k]})
    graph = [node("sum", "add_n", "x", "y", "z")]
    yield case("backward-add_n", graph, {"z": [n, k, m]})
    yield case("merged-unknowns", graph, {"x": [n, 0, 0], "y": [0, k, 0], "z": [0, 0, m]})
    graph = [node("side", "FullyConnected", "extra", num_hidden=n), *mlp(rng)]
    for partial in (False, True):
        tag = "partial" if partial else "incomplete"
        yield case(tag + "-branch", graph, {"data": [n, k]}, partial, outputs=["top", "side"])
        yield case(
            tag + "-broadcast", [node("b", pick(rng, BROADCAST), "x", "y")], {"x": [n, k]}, partial
        )
    yield case("partial-batch", mlp(rng), {"data": [0, k]}, True)
    yield case("partial-nothing", [node("b", pick(rng, BINARY), "x", "y")], {}, True)


def type_cases(rng):
    def case(name, graph, types, **more):
        return dict(id="type-" + name, kind="types", graph=graph, types=types, **more)

    for dtype in ("float16", "float64"):
        yield case("mlp-" + dtype, mlp(rng, loss=pick(rng, LOSSES)), {"data": dtype})
    wide, narrow = pick(rng, ["float64", "int32", "int64"]), pick(rng, ["float16", "uint8"])
    graph = [node("a", "negative", "x"), node("b", pick(rng, BINARY), "a", "y")]
    yield case("backward", graph, {"y": wide})
    yield case("from-variable", [node("y", "Variable", dtype=narrow), *graph], {})
    yield case("incomplete", [*graph, node("c", "negative", "z")], {"x": wide}, outputs=["b", "c"])
    graph = [node("c", "Cast", "x", dtype=wide), node("b", "concat", "c", "y", dim=0)]
    yield case("cast", graph, {"x": narrow})
    graph = [node("e", "Embedding", "words", input_dim=size(rng), output_dim=size(rng))]
    yield case("embedding", graph, {"words": pick(rng, ["int32", "int64"])})


def conflict_cases(rng):
    """Each pairs a wrong request with a right one, so that refusing everything cannot pass."""

    def case(name, graph, action, right, **wrong):
        return {
            "id": "conflict-" + name,
            "kind": "conflict",
            "action": action,
            "right": dict(right, graph=graph),
            "wrong": dict(right, graph=graph, **wrong),
        }

    def shapes(name, graph, right, action="shapes", **changes):
        return case(name, graph, action, {"shapes": right}, shapes=dict(right, **changes))

    n, k, m = distinct(rng, 3)
    pair, both = [node("b", pick(rng, BINARY), "x", "y")], {"x": [n, k], "y": [n, k]}
    yield shapes("elemwise-no-broadcast", pair, both, y=[1, k])
    yield shapes("simple_bind", pair, both, "simple_bind", y=[n, k, 1])
    yield shapes("broadcast", [node("b", pick(rng, BROADCAST), "x", "y")], both, y=[n + 1, k])
    yield shapes("concat", [node("c", "concat", "x", "y", dim=1)], both, y=[n + 1, k])
    yield shapes("dot", [node("d", "dot", "x", "y", transpose_b=True)], both, y=[n, k + 1])
    yield shapes("split", [node("s", "split", "x", num_outputs=k)], {"x": [n, k]}, x=[n, k + 1])
    yield shapes("reduce-axis", [node("s", "sum", "x", axis=2)], {"x": [n, k, m]}, x=[n, k])
    dense = [node("fc", "FullyConnected", "x", num_hidden=m)]
    yield shapes("weight", dense, {"x": [n, k], "fc_weight": [m, k]}, fc_weight=[m, k + 1])
    yield shapes(
        "far-apart",
        [*dense, node("t", "tanh", "fc"), node("b", "add_n", "t", "y")],
        {"x": [n, k], "y": [n, m]},
        y=[n + 1, m],
    )
    yield case(
        "simple_bind-incomplete",
        dense,
        "simple_bind",
        {"shapes": {"x": [n, k]}},
        shapes={"fc_bias": [m]},
    )
    yield case(
        "types",
        pair,
        "types",
        {"types": {"x": "float32", "y": "float32"}},
        types={"x": "float32", "y": pick(rng, ["float64", "int32"])},
    )
    yield shapes("bind-shape", pair, both, "bind", y=[n, k + 1])
    yield case("bind-missing", pair, "bind", {"shapes": both}, shapes={"x": [n, k]})
    for name, right, wrong in [
        ("required-attr", dense, [node("fc", "FullyConnected", "x")]),
        ("unknown-attr", dense, [node("fc", "FullyConnected", "x", num_hidden=m, hidden=k)]),
        (
            "enum-attr",
            [node("a", "Activation", "x", act_type="relu")],
            [node("a", "Activation", "x", act_type="rectify")],
        ),
    ]:
        yield {
            "id": "conflict-" + name,
            "kind": "conflict",
            "action": "shapes",
            "right": {"graph": right, "shapes": {"x": [n, k]}},
            "wrong": {"graph": wrong, "shapes": {"x": [n, k]}},
        }
    text = _sym.build(_sym.library(peer=True), dense).tojson()
    yield case(
        "json-unknown-op",
        [],
        "shapes",
        {"json": text, "shapes": {"x": [n, k]}},
        json=text.replace("FullyConnected", "NoSuchOp"),
    )


def labelled(rng, case_id, loss, attrs, **more):
    batch, width = dims(rng, 2, 3, 6)
    label = indices(rng, [batch], width) if loss == LOSSES[0] else normal(rng, [batch, width])
    if "ignore_label" in attrs:
        label[:2] = attrs["ignore_label"], 0
    graph = [*mlp(rng, width), node("out", loss, "top", **attrs)]
    given = {"data": [batch, size(rng)], "out_label": label}
    return bound(rng, case_id, graph, given, loss=True, fixed=["out_label"], **more)


def executor_cases(rng):
    for i, (loss, attrs) in enumerate(
        [(loss, {}) for loss in LOSSES]
        + [
            (LOSSES[0], {"normalization": "batch", "grad_scale": number(rng, 0.2, 3)}),
            (LOSSES[0], {"normalization": "valid", "use_ignore": True, "ignore_label": 1}),
            (pick(rng, LOSSES[1:]), {"grad_scale": number(rng, 0.2, 3)}),
        ]
    ):
        yield labelled(rng, f"loss-{i}", loss, attrs, modes="TIT", req=pick(rng, ["write", "add"]))
    n, k, m = distinct(rng, 3)
    yield bound(
        rng,
        "loss-multi_output",
        [node("out", LOSSES[0], "x", multi_output=True)],
        {"x": [n, k, m], "out_label": indices(rng, [n, m], k)},
        loss=True,
        fixed=["out_label"],
    )
    for how in ("dicts", "lists", "simple"):
        for req in ("write", "add", "null"):
            yield bound(
                rng,
                f"bind-{how}-{req}",
                mlp(rng),
                {"data": dims(rng, size(rng, 2, 3))},
                req,
                "TT",
                bind=how,
            )
    graph = [node("a", pick(rng, UNARY), "x"), node("b", "elemwise_mul", "a", "a")]
    yield bound(rng, "same-output-twice", graph, {"x": [n, k]}, "null", "I", outputs=list("bab"))
    yield bound(rng, "heads-variable-output", graph, {"x": [n, k]}, outputs=["x", "b"])
    yield bound(
        rng,
        "heads-unused-split",
        [node("s", "split", "x", num_outputs=k)],
        {"x": [n, k, m]},
        outputs=[f"s:{size(rng, 0, k - 1)}"],
    )
    graph = [
        node("a", "**", "x", 2),
        node("b", "+", "a", number(rng, 1, 2)),
        node("c", "/", "y", "b"),
        node("d", "/", number(rng, 1, 2), "b"),
        node("e", "neg", "c"),
        node("f", "-", "e", "d"),
        node("g", "/", "f", 4),
    ]
    yield bound(rng, "python-operators", graph, {"x": [n, k], "y": [n, k]})
    for i in range(8):
        yield dag_case(
            rng,
            f"dag-pointwise-{i}",
            [*POINTWISE, "scalar"],
            modes="TT",
            req=["write", "mixed"][i % 2],
        )
    for i in range(18):
        yield dag_case(
            rng,
            f"dag-mixed-{i}",
            [*NAMED, "scalar", "stop"],
            modes="TIT",
            req=["write", "add", "mixed"][i % 3],
        )
    for i in range(5):
        yield dag_case(rng, f"dag-inference-{i}", [*NAMED, "scalar"], modes="II", req="null")
    for i, grows in enumerate([False, False, True]):
        batch, width = size(rng, 4, 6), size(rng)
        case = bound(rng, f"reshape-{i}", mlp(rng), {"data": [batch, width]}, bind="simple")
        rows = batch + size(rng, 1, 3) * (1 if grows else -1)
        heads = [normal(rng, [rows, case["steps"][0]["heads"][0].shape[1]])]
        after = {"train": True, "feed": {"data": normal(rng, [rows, width])}, "heads": heads}
        yield dict(case, kind="reshape", after=after, grows=grows)


def sparse_cases(rng):
    for i, how in enumerate(["dicts", "simple", "dicts", "simple"]):
        rows, shape = size(rng, 8, 20), dims(rng, 1 + i // 2)
        graph = [
            node(
                "emb", "Embedding", "words", input_dim=rows, output_dim=size(rng), sparse_grad=True
            ),
            node("act", pick(rng, UNARY[:2]), "emb"),
        ]
        case = bound(
            rng,
            f"sparse-embedding-{i}",
            graph,
            {"words": indices(rng, shape, rows)},
            modes="TT",
            fixed=["words"],
            bind=how,
            sparse_grads=["emb_weight"],
        )
        case["steps"][1]["feed"] = {"words": indices(rng, shape, rows)}
        yield case
        table = normal(rng, [size(rng), rows]) * (rng.random(rows) < 0.6)
        table *= rng.random(table.shape) < 0.5
        table[0, 0] = 1
        graph = [
            node("x", "Variable", stype="csr"),
            node("d", "dot", "x", "w"),
            node("act", pick(rng, UNARY[:2]), "d"),
        ]
        yield bound(
            rng,
            f"sparse-dot-{i}",
            graph,
            {"x": table, "w": [rows, size(rng)]},
            modes="TT",
            fixed=["x"],
            bind=how,
            stypes={"x": "csr"},
            sparse_grads=["w"],
        )
    graph = [node("emb", "Embedding", "words", input_dim=rows, output_dim=size(rng))]
    yield bound(
        rng,
        "dense-embedding-add",
        graph,
        {"words": indices(rng, [3, rows], rows)},
        "add",
        "TT",
        fixed=["words"],
    )


def update_inputs(op):
    return ["weight", "grad"] + ["state_" + state for state in STATES[op]]


def update_text(op, attrs, slope):
    """JSON for op(weight, grad, states), where the graph slope may compute "grad"."""
    mx = _sym.library(peer=True)
    doc = json.loads(_sym.build(mx, slope, update_inputs(op)).tojson())
    doc["nodes"].append(
        {
            "op": op,
            "name": "step",
            "inputs": doc["heads"],
            "attrs": {key: str(value) for key, value in attrs.items()},
        }
    )
    doc["heads"] = [[len(doc["nodes"]) - 1, 0, 0]]
    doc["node_row_ptr"].append(len(doc["nodes"]))
    return json.dumps(doc)


def update_cases(rng):
    for op, states in STATES.items():
        for form in ("fed", "computed", "composed"):
            attrs = {
                "lr": number(rng, 0.01, 0.2),
                "wd": number(rng, 0, 0.1),
                "rescale_grad": number(rng, 0.5, 2),
            }
            if "mom" in states:
                attrs["momentum"] = number(rng, 0.5, 0.95)
            if op == "signum_update":
                attrs["wd_lh"] = number(rng, 0, 0.1)
            if coin(rng):
                attrs["clip_gradient"] = number(rng, 0.5, 1.5)
            n, k, m = distinct(rng, 3)
            slope, given = [], {"grad": [k, m], "weight": [k, m]}
            if form != "fed":
                slope = [
                    node("fit", "dot", "x", "weight"),
                    node("miss", "elemwise_sub", "fit", "y"),
                    node("grad", "dot", "x", "miss", transpose_a=True),
                ]
                given = {"x": [n, k], "weight": [k, m]}
            case = bound(
                rng,
                f"update-{op}-{form}",
                [],
                given,
                "null",
                "TITT",
                bind="dicts",
                json=update_text(op, attrs, slope),
                carry={} if form == "fed" else {"weight": 0},
            )
            if form == "composed":
                case["expect"] = run(case, peer=True)
                case["why"] = "mx.sym cannot compose update ops: MXNet ran this graph from JSON"
                del case["json"]
                case["graph"] = [*slope, node("step", op, *update_inputs(op), **attrs)]
            yield case


def older(text, dialect):
    """Rewrites current JSON the way that MXNet 0.9 ("attr") or 0.8 ("param") wrote it."""
    doc = json.loads(text)
    for item in doc["nodes"]:
        attrs = item.pop("attrs", {})
        if dialect == "param":
            item.update(
                param={} if item["op"] == "null" else attrs,
                backward_source_id=-1,
                inputs=[entry[:2] for entry in item["inputs"]],
                op=item["op"].replace("SoftmaxOutput", "Softmax"),
            )
        elif attrs:
            item["attr"] = attrs
    doc["attrs"] = {"mxnet_version": ["int", 905]}
    if dialect == "param":
        doc = {
            "nodes": doc["nodes"],
            "arg_nodes": doc["arg_nodes"],
            "heads": [entry[:2] for entry in doc["heads"]],
        }
    return json.dumps(doc)


def json_cases(rng):
    def from_text(case, dialect=None):
        text = _sym.symbol_of(_sym.library(peer=True), case).tojson()
        del case["graph"]
        return dict(case, json=older(text, dialect) if dialect else text)

    for i in range(4):
        yield dag_case(rng, f"json-round-trip-{i}", [*NAMED, "scalar"], round_trip=True)
        yield from_text(dag_case(rng, f"json-load-{i}", [*NAMED, "scalar", "stop"]))
    for dialect in ("attr", "param"):
        yield from_text(labelled(rng, "json-load-" + dialect, LOSSES[0], {}), dialect)
    yield {"id": "json-written-mlp", "kind": "written", "graph": mlp(rng, loss=LOSSES[0])}
    for i in range(2):
        graph, outputs, _ = dag(rng, ["binary", "dense", "dot", "split", "view", "reduce"], 6)
        yield {"id": f"json-written-{i}", "kind": "written", "graph": graph, "outputs": outputs}


def cases(rng):
    for group in (
        structure_cases,
        shape_cases,
        type_cases,
        conflict_cases,
        executor_cases,
        sparse_cases,
        update_cases,
        json_cases,
    ):
        yield from group(rng)


# Running


def run_lists(mx, case):
    symbol = _sym.symbol_of(mx, case)
    names = symbol.list_outputs()
    return dict(
        _sym.interface(symbol),
        count=len(symbol),
        internals=symbol.get_internals().list_outputs(),
        each=[[part.name, *part.list_arguments()] for part in symbol],
        by_name=symbol[names[-1]].list_outputs(),
    )


def run_internals(mx, case):
    part = _sym.symbol_of(mx, case).get_internals()[case["cut"]]
    return dict(
        _sym.interface(part),
        name=part.name,
        children=part.get_children().list_outputs(),
        shapes=part.infer_shape(data=tuple(case["shape"])),
    )


def run_compose(mx, case):
    outer = _sym.symbol_of(mx, case)
    whole = outer(data=_sym.build(mx, case["inner"]), name="whole")
    return {
        "whole": _sym.interface(whole),
        "outer": _sym.interface(outer),
        "shapes": whole.infer_shape(raw=tuple(case["shape"])),
    }


def run_attrs(mx, case):
    symbol = _sym.symbol_of(mx, case)
    data, table = symbol.get_internals()["data"], symbol.attr_dict()
    return {
        "op": symbol.list_attr(),
        "one": symbol.attr("num_hidden"),
        "none": data.attr("no"),
        "variable": {k: v for k, v in data.list_attr().items() if k.startswith("__")},
        "table": table["fc"],
        "inherited": table["fc_weight"]["__stage__"],
    }


def run_auto_names(mx, case):
    """Counters are global, so only their steps are compared."""
    first = mx.sym.FullyConnected(mx.sym.Variable("x"), num_hidden=case["width"])
    second = mx.sym.FullyConnected(mx.sym.tanh(first) + first, num_hidden=case["width"])
    names = (2 * second).get_internals().list_outputs()
    counts = [int(re.search(r"\d+", symbol.name).group()) for symbol in (first, second)]
    return {"names": [re.sub(r"\d+", "#", name) for name in names], "step": counts[1] - counts[0]}


def run_shapes(mx, case):
    symbol = _sym.symbol_of(mx, case)
    infer = symbol.infer_shape_partial if case.get("partial") else symbol.infer_shape
    return {"arguments": symbol.list_arguments(), "shapes": infer(**_sym.tuples(case["shapes"]))}


def run_types(mx, case):
    types = {name: np.dtype(dtype).type for name, dtype in case["types"].items()}
    found = _sym.symbol_of(mx, case).infer_type(**types)
    return {"types": [group and [np.dtype(t).name for t in group] for group in found]}


def run_bind(mx, case):
    args = {name: mx.nd.ones(shape) for name, shape in _sym.tuples(case["shapes"]).items()}
    return _sym.read(_sym.symbol_of(mx, case).bind(mx.cpu(), args).forward()[0])


def run_simple_bind(mx, case):
    executor = _sym.symbol_of(mx, case).simple_bind(mx.cpu(), **_sym.tuples(case["shapes"]))
    return _sym.read_all(executor.arg_dict)


def run_conflict(mx, case):
    action = KINDS[case["action"]]
    return {
        "right": action(mx, case["right"]),
        "refused": _sym.refuses(lambda: action(mx, case["wrong"])),
    }


def run_reshape(mx, case):
    """The new executor shares the weights of the old one: they change after it is made."""
    old, args, _, _ = _sym.bind(mx, _sym.symbol_of(mx, case), case)
    before = _sym.run_step(mx, old, case["steps"][0])
    new = old.reshape(allow_up_sizing=case["grows"], data=case["after"]["feed"]["data"].shape)
    args["top_weight"][:] = _sym.to_nd(mx, 2 * case["args"]["top_weight"])
    return {
        "before": before,
        "after": _sym.run_step(mx, new, case["after"]),
        "grads": _sym.read_all(new.grad_dict),
    }


def run_written(mx, case):
    doc = json.loads(_sym.symbol_of(mx, case).tojson())
    nodes = [
        {
            "op": item["op"],
            "name": item["name"],
            "inputs": item["inputs"],
            "attrs": None if item["op"] == "null" else item.get("attrs", {}),
        }
        for item in doc["nodes"]
    ]
    return {
        "nodes": nodes,
        "arg_nodes": doc["arg_nodes"],
        "heads": doc["heads"],
        "node_row_ptr": doc["node_row_ptr"],
        "version": doc["attrs"]["mxnet_version"],
    }


KINDS = {
    "lists": run_lists,
    "internals": run_internals,
    "compose": run_compose,
    "attrs": run_attrs,
    "auto_names": run_auto_names,
    "shapes": run_shapes,
    "types": run_types,
    "bind": run_bind,
    "simple_bind": run_simple_bind,
    "conflict": run_conflict,
    "execute": _sym.execute,
    "reshape": run_reshape,
    "written": run_written,
}


def run(case, peer):
    mx = _sym.library(peer)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # incomplete inference warns
        return KINDS[case["kind"]](mx, case)
