"""Symbols as JSON: every dialect, what opreg adds, graphs that cannot run, and bad files."""

import json
import math

import numpy as np
import pytest

import nd
import opreg
import sym
from tests.nd.files.making import STORED, call, graph, variable


def network():
    hidden = sym.FullyConnected(sym.var("data"), num_hidden=3, no_bias=True, name="größe")
    return sym.BatchNorm(hidden, eps=1e-05, name="bn")


def training_step():
    weight, rate = sym.var("w", shape=(2,)), sym.var("rate")
    return sym.signum_update(weight, sym.var("g"), lr=rate, momentum=0.9, out=weight, name="step")


def reloaded(document):
    return json.loads(sym.load_json(json.dumps(document)).tojson())


def test_the_document_is_mxnets():
    assert json.loads(network().tojson()) == {
        "nodes": [
            variable("data"),
            variable("größe_weight"),
            call("FullyConnected", "größe", 0, 1, no_bias="True", num_hidden="3"),
            variable("bn_gamma"),
            variable("bn_beta"),
            variable("bn_moving_mean", __init__='["zero", {}]'),
            variable("bn_moving_var", __init__='["one", {}]'),
            call("BatchNorm", "bn", 2, 3, 4, [5, 0, 1], [6, 0, 1], eps="1e-05"),
        ],
        "arg_nodes": [0, 1, 3, 4, 5, 6],
        "node_row_ptr": [0, 1, 2, 3, 4, 5, 6, 7, 10],
        "heads": [[7, 0, 0]],
        "attrs": {"mxnet_version": ["int", 10901]},
    }
    assert "größe" in network().tojson()  # MXNet cannot read \u escapes.


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends(tmp_path, encoding):
    clean = network().tojson()
    (tmp_path / "a").write_bytes(clean.replace("\n", "\r\n").encode(encoding))
    assert sym.load(tmp_path / "a").tojson() == sym.load_json("\ufeff" + clean).tojson() == clean


def test_numbers_where_mxnet_wrote_strings():
    typed = {"kernel": [3, 3], "num_filter": 8, "no_bias": True, "layout": None, "lr_mult": 0.5}
    texts = {"kernel": "(3, 3)", "num_filter": "8", "no_bias": "True", "layout": "None"}
    loose = graph(variable(7), variable("w"), call("Convolution", "c", 0, ["1", 0.0], **typed))
    assert reloaded(loose)["nodes"] == [
        variable("7"),
        variable("w"),
        call("Convolution", "c", 0, 1, **texts, __lr_mult__="0.5"),
    ]


@pytest.mark.parametrize("scalar", [0.25, 1e-7, 0.1 + 0.2, math.inf])
def test_scalars_come_back_exactly(scalar):
    loaded = sym.load_json((sym.var("x") * scalar).tojson())
    assert loaded.eval(x=nd.ones(1, dtype="float64"))[0].asnumpy().tolist() == [scalar]


@pytest.mark.parametrize("name", ['a"b\\', "two\nlines", "\x1b[2J", "[" * 100, "\ud800"])
def test_any_name_survives(tmp_path, name):
    sym.var(name).save(tmp_path / "a")
    assert sym.load(tmp_path / "a").name == name


def test_the_dialect_of_mxnet_0_8():
    def old(op, name, *inputs, attr=None, **param):
        links = [[number, 0] for number in inputs]
        return {"op": op, "name": name, "inputs": links, "param": param, "attr": attr}

    users = {"weight_lr_mult": "2", "ctx_group": "a", "mood": "calm"}
    nodes = [
        *(old("null", name) for name in ("data", "w", "gamma", "beta", "label")),
        old("FullyConnected", "fc", 0, 1, attr=users, num_hidden="3", no_bias="True"),
        old("BatchNorm", "bn", 5, 2, 3),
        old("Softmax", "loss", 6, 4),
    ]
    loaded = sym.load_json(json.dumps({"nodes": nodes, "heads": [[7, 0]]}))
    assert loaded.list_auxiliary_states() == ["bn_moving_mean", "bn_moving_var"]
    assert loaded.attr_dict() == {
        "w": {"__lr_mult__": "2", "lr_mult": "2"},
        "fc": {"__ctx_group__": "a", "__mood__": "calm", "num_hidden": "3", "no_bias": "True"}
        | {"ctx_group": "a"},
    }
    assert json.loads(loaded.tojson())["nodes"][-1]["op"] == "SoftmaxOutput"
    assert sym.load_json(loaded.tojson()).infer_shape(data=(2, 5))[1] == [(2, 3)]


@pytest.mark.parametrize(("version", "expected"), [(904, [2]), (905, [1, 0])])
def test_argmax_of_axis_minus_one_once_meant_all_axes(version, expected):
    node = {"op": "argmax", "name": "top", "inputs": [[0, 0, 0]], "attr": {"axis": "-1"}}
    loaded = sym.load_json(json.dumps(graph(variable("x"), node, version=version)))
    assert loaded.eval(x=nd.array([[1, 2], [4, 3]]))[0].asnumpy().tolist() == expected


def test_nodes_may_come_in_any_order_and_carry_tuning():
    document = graph(call("sum", "total", 1, workspace="512"), variable("x"), heads=[0])
    assert sym.load_json(json.dumps(document)).eval(x=nd.ones(3))[0].asscalar() == 3


def test_variables_of_one_name_are_one_node():
    total = sym.elemwise_add(sym.var("x", shape=(2,)), sym.var("x"), name="total")
    expected = [variable("x", __shape__="(2,)"), call("elemwise_add", "total", 0, 0)]
    assert json.loads(total.tojson())["nodes"] == expected


def test_a_graph_that_cannot_run_is_saved_unchanged_and_lists_all_its_problems():
    inner = graph(variable("i"), call("relu", "r", 0))
    document = graph(
        variable("x"),
        variable("state"),
        call("_contrib_Future", "a", 0, [1, 0, 1], knob="(1,2)"),
        call("Activation", "b", [2, 1, 0], act_type="dance"),
        call("relu", "c", 3, 3),
        {**call("_foreach", "d", 4), "subgraphs": [inner], "control_deps": [2]},
    )
    document |= {"arg_nodes": [0, 1], "node_row_ptr": [0, 1, 2, 5, 6, 7, 8]}
    assert reloaded(document) == document
    loaded = sym.load_json(json.dumps(document))
    assert loaded.list_arguments() == ["x", "state"]
    with pytest.raises(opreg.OpregError) as raised:
        loaded.simple_bind(x=(1,))
    for words in (
        "'_contrib_Future', '_foreach'",
        "'dance'",
        "takes 1 inputs, but the file gives 2",
    ):
        assert words in str(raised.value)


@pytest.mark.parametrize("stored", [False, True])
def test_out_and_a_symbolic_rate_round_trip(stored):
    loaded = sym.load(STORED / "step.json") if stored else sym.load_json(training_step().tojson())
    assert json.loads(loaded.tojson())["nodes"][-1]["attrs"] == {
        "__opreg_version__": "1",
        "__opreg_fed__": "lr",
        "__opreg_out__": "input:0",
        "momentum": "0.9",
    }
    assert loaded.list_attr() == {"momentum": "0.9"}
    weight, mom = nd.ones(2), nd.zeros(2)
    loaded.eval(w=weight, g=nd.array([1, -1]), rate=nd.array([0.25]), step_mom=mom)
    assert weight.asnumpy().tolist() == [0.75, 1.25]
    np.testing.assert_allclose(mom.asnumpy(), [-0.1, 0.1], rtol=1e-6)


def test_out_need_not_be_an_input():
    text = sym.relu(sym.var("x"), out=sym.var("a:b")).tojson()
    target = nd.zeros(2)
    sym.load_json(text).eval(**{"x": nd.array([-1, 2]), "a:b": target})
    assert target.asnumpy().tolist() == [0, 2]
    with pytest.raises(opreg.OpregError, match="the graph has nothing at 'node:0:0:a:b'"):
        sym.load_json(text.replace("node:1", "node:0"))


def test_attributes_from_a_newer_opreg_are_kept_but_not_run():
    text = training_step().tojson().replace('version__": "1"', 'version__": "2"')
    assert sym.load_json(text).tojson() == text
    with pytest.raises(opreg.OpregError, match="needs a newer opreg"):
        sym.load_json(text).infer_shape()


def test_a_long_chain_needs_no_recursion():
    nodes = [variable("x"), *(call("relu", f"r{i}", i) for i in range(10_000))]
    assert reloaded(graph(*nodes))["nodes"] == nodes


X = variable("x")
BAD = {
    "line 1, column 1: JSON is truncated": b"",
    "line 2, column 2: JSON is truncated": b'{\n "nod',
    "line 1, column 10: JSON is invalid": b'{"nodes" []}',
    "byte 2 is not utf-8 text": b'{"\xe9"}',
    "64 levels deep": b"[" * 1_000_000,
    "too many digits": b"1" * 5000,
    "not a symbol": {"layers": []},
    "nodes must be a list": {"nodes": 3, "heads": []},
    "node 1 must have an op and a name": graph(X, {"name": "y"}),
    "heads: the graph has no outputs": graph(X, heads=[]),
    "heads: there is no node 5 among 1": graph(X, heads=[5]),
    r"heads: node 0 \('x'\) has no output 2": graph(X, heads=[[0, 2, 0]]),
    r"node 1 \('r'\): inputs: there is no node 9": graph(X, call("relu", "r", 9)),
    r"node 1 \('r'\): inputs: \[-1, 0, 0\] does not": graph(X, call("relu", "r", -1)),
    r"node 1 \('r'\): node 0 \('x'\) has no output 1": graph(X, call("relu", "r", [0, 1, 0])),
    "itself, in a cycle of length 1": graph(call("relu", "r", 0)),
    "itself, in a cycle of length 2": graph(call("relu", "a", 1), call("Unknown", "b", 0)),
    "a variable cannot have inputs": graph(X, call("null", "y", 0)),
    r"arg_nodes: node 1 \('r'\) is not": graph(X, call("relu", "r", 0)) | {"arg_nodes": [1]},
    "attrs must be an object": graph({**X, "attrs": "none"}),
    "4000000 outputs in all": graph(call("Unknown", "u"), heads=[[0, 10**15, 0]]),
    "mxnet_version: expected int": graph(X, version="new"),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_gets_an_error_with_its_name_and_the_place(tmp_path, message):
    content = BAD[message]
    (tmp_path / "bad").write_bytes(
        content if type(content) is bytes else json.dumps(content).encode()
    )
    with pytest.raises(opreg.OpregError, match=f"bad: .*{message}"):
        sym.load(tmp_path / "bad")


@pytest.mark.parametrize(
    "node",
    [
        call("Concat", "n", 0, num_args=str(10**12)),
        call("SliceChannel", "n", 0, num_outputs=str(10**12)),
        call("Reshape", "n", 0, shape="__import__('os').abort()"),
    ],
    ids=lambda node: node["op"],
)
def test_absurd_parameters_are_neither_allocated_nor_evaluated(node):
    loaded = sym.load_json(json.dumps(graph(X, node)))
    with pytest.raises(opreg.OpregError, match="cannot run: node 'n'"):
        loaded.infer_shape(x=(2, 2))
