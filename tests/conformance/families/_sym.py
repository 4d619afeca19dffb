"""What the families that use the symbol front share: graphs as plain data, and running them.

A graph is a list of nodes in dependency order. An input is a node's name, "name:2" for one of
its outputs, or a number beside a Python operator. A name that no node has is a variable.
"""

import operator
import os

import numpy as np

OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "neg": operator.neg,
}
STALE = 7.0  # what a gradient buffer holds before the first backward pass


def library(peer):
    if peer:
        # MXNet's graph fusion gives wrong values where a fused node has a second reader.
        os.environ["MXNET_SUBGRAPH_BACKEND"] = "NONE"
        import mxnet as mx
    else:
        import opreg as mx
    return mx


def size(rng, low=2, high=5):
    return int(rng.integers(low, high + 1))


def dims(rng, rank, low=2, high=5):
    return [size(rng, low, high) for _ in range(rank)]


def pick(rng, options):
    return options[int(rng.integers(len(options)))]


def coin(rng):
    return bool(rng.integers(2))


def number(rng, low, high):
    return round(float(rng.uniform(low, high)), 3)


def normal(rng, shape, scale=1.0):
    return (scale * rng.standard_normal(shape)).astype("float32")


def indices(rng, shape, count):
    return rng.integers(count, size=shape).astype("float32")


def node(name, op, *inputs, **attrs):
    return {"name": name, "op": op, "inputs": list(inputs), "attrs": attrs}


def tuples(mapping):
    """JSON turns tuples into lists; this turns them back."""
    return {key: tuple(v) if isinstance(v, list) else v for key, v in mapping.items()}


def build(mx, graph, outputs=None):
    """The symbol of the last node, or a Group of the named outputs."""
    made = {}

    def find(ref):
        if not isinstance(ref, str):
            return ref
        name, _, index = ref.partition(":")
        if name not in made:
            made[name] = mx.sym.Variable(name)
        return made[name][int(index)] if index else made[name]

    for item in graph:
        name, op, attrs = item["name"], item["op"], tuples(item["attrs"])
        inputs = [find(ref) for ref in item["inputs"]]
        if op == "Variable":
            made[name] = mx.sym.Variable(name, **attrs)
        elif op in OPERATORS:
            made[name] = OPERATORS[op](*inputs)
        else:
            made[name] = getattr(mx.sym, op)(*inputs, name=name, **attrs)
    return mx.sym.Group([find(ref) for ref in outputs]) if outputs else find(graph[-1]["name"])


def symbol_of(mx, case):
    if "json" in case:
        symbol = mx.sym.load_json(case["json"])
    else:
        symbol = build(mx, case["graph"], case.get("outputs"))
    return mx.sym.load_json(symbol.tojson()) if case.get("round_trip") else symbol


def interface(symbol):
    return {
        "arguments": symbol.list_arguments(),
        "outputs": symbol.list_outputs(),
        "auxiliary": symbol.list_auxiliary_states(),
    }


def refuses(action):
    """Whether action raises. A missing or unfinished feature is no refusal: it propagates."""
    try:
        action()
    except (AttributeError, ImportError, NameError, NotImplementedError):
        raise
    except Exception:
        return True
    return False


def to_nd(mx, value, stype="default"):
    array = mx.nd.array(value, dtype=value.dtype)
    return array if stype == "default" else array.tostype(stype)


def to_nds(mx, values):
    return {name: to_nd(mx, value) for name, value in values.items()}


def read(array):
    if array is None:
        return None
    if array.stype == "row_sparse":
        return {"rows": array.indices.asnumpy(), "dense": array.asnumpy().copy()}
    return array.asnumpy().copy()


def read_all(arrays):
    return {name: read(array) for name, array in arrays.items()}


def bind(mx, symbol, case):
    """An executor, and the argument, gradient and auxiliary arrays that it must work in."""
    stypes, request = case.get("stypes", {}), case["grad_req"]
    args = {k: to_nd(mx, v, stypes.get(k, "default")) for k, v in case["args"].items()}
    aux = to_nds(mx, case["aux"])
    if case["bind"] == "simple":
        shapes = {name: args[name].shape for name in case["given"]}
        types = {name: value.dtype.type for name, value in case["args"].items()}
        executor = symbol.simple_bind(mx.cpu(), grad_req=request, type_dict=types, **shapes)
        executor.copy_params_from(args, aux)
        return executor, executor.arg_dict, executor.grad_dict, executor.aux_dict
    grads = {}
    for name, value in case["args"].items():
        if name in case.get("sparse_grads", ()):
            grads[name] = mx.nd.sparse.zeros("row_sparse", value.shape)
        elif request != "null" and name not in stypes:
            grads[name] = to_nd(mx, np.full_like(value, STALE))
    given = [args, grads or None, request, aux]
    if case["bind"] == "lists":
        orders = [symbol.list_arguments()] * 3 + [symbol.list_auxiliary_states()]
        given = [[g[k] for k in o] if isinstance(g, dict) else g for g, o in zip(given, orders)]
    return symbol.bind(mx.cpu(), *given), args, grads, aux


def run_step(mx, executor, step):
    executor.forward(is_train=step["train"], **to_nds(mx, step.get("feed", {})))
    outputs = [read(output) for output in executor.outputs]
    if step.get("heads") == "loss":
        executor.backward()
    elif step.get("heads"):
        executor.backward([to_nd(mx, head) for head in step["heads"]])
    mx.nd.waitall()  # reading a moving statistic does not wait for the pass that updates it
    return outputs


def execute(mx, case):
    """Binds the case's symbol and reports the arrays after each of its steps."""
    symbol = symbol_of(mx, case)
    executor, args, grads, aux = bind(mx, symbol, case)
    result = {"arguments": symbol.list_arguments(), "auxiliary": symbol.list_auxiliary_states()}
    result["steps"] = []
    for step in case["steps"]:
        seen = {"outputs": run_step(mx, executor, step), "aux": read_all(aux)}
        if step.get("heads"):
            seen["grads"] = read_all(grads)
        result["steps"].append(seen)
        for name, index in case.get("carry", {}).items():
            executor.outputs[index].copyto(args[name])
    if case.get("read_args", True):
        result["args"] = read_all(args)
    return result


def initial(rng, name, shape):
    """A value on the scale that suits a variable of this name."""
    if name.endswith(("_var", "_gamma")):
        return rng.uniform(0.5, 1.5, shape).astype("float32")
    return normal(rng, shape, np.prod(shape[1:]) ** -0.5 if name.endswith("_weight") else 1.0)


def bound(rng, case_id, graph, given, req="write", modes="T", loss=False, fixed=(), **more):
    """Draws a case for execute(); only recording calls it.

    given maps inputs to shapes or values. modes has a letter per step: T trains, I infers.
    req may be "mixed". The arguments named in fixed get no gradient.
    """
    case = {"id": case_id, "kind": "execute", "graph": graph, "rtol": 2e-4, "atol": 5e-5}
    case.update({"bind": pick(rng, ["dicts", "lists", "simple"]), "given": list(given)}, **more)
    symbol = symbol_of(library(peer=True), case)
    shapes = {name: tuple(getattr(value, "shape", value)) for name, value in given.items()}
    arg_shapes, out_shapes, aux_shapes = symbol.infer_shape(**shapes)
    names = symbol.list_arguments()
    args = {name: initial(rng, name, shape) for name, shape in zip(names, arg_shapes)}
    args.update({name: value for name, value in given.items() if hasattr(value, "shape")})
    aux = {k: initial(rng, k, s) for k, s in zip(symbol.list_auxiliary_states(), aux_shapes)}
    if req == "mixed" or fixed:
        options = ["write", "add", "null"] if req == "mixed" else [req]
        req = {name: "null" if name in fixed else pick(rng, options) for name in names}
        req[next(name for name in names if name not in fixed)] = pick(rng, options[:2])
    fed = [name for name, value in given.items() if not hasattr(value, "shape")][:1]
    steps = [{"train": mode == "T"} for mode in modes]
    for step in steps[1:]:
        step["feed"] = {name: normal(rng, shapes[name]) for name in fed}
    for step in steps:
        if step["train"] and req != "null":
            step["heads"] = "loss" if loss else [normal(rng, shape) for shape in out_shapes]
    return dict(case, args=args, aux=aux, grad_req=req, steps=steps)
