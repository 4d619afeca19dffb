"""print_summary and plot_network."""

import json

import pytest

import opreg as mx
from tests.nd.files.making import call, graph, variable


def network():
    conv = mx.sym.Convolution(mx.sym.var("data"), kernel=(3, 3), num_filter=4, name="conv")
    return mx.sym.elemwise_add(mx.sym.BatchNorm(conv, name="bn"), conv, name="add")


def summary(capsys, *args, **keywords):
    mx.viz.print_summary(*args, **keywords)
    lines = capsys.readouterr().out.splitlines()
    return [line for line in lines if line.strip("_=")]


def test_summary(capsys):
    assert summary(capsys, network(), {"data": (1, 2, 8, 8)}, positions=[20, 34, 43, 60]) == [
        "Layer (type)        Output Shape  Param #  Previous Layer",
        "data(null)          2x8x8         0",
        "conv(Convolution)   4x6x6         76       data",
        "bn(BatchNorm)       4x6x6         8        conv",
        "add(elemwise_add)   4x6x6         0        bn",
        "                                           conv",
        "Total params: 84",
    ]


def test_a_total_without_shapes_is_not_passed_off_as_whole(capsys):
    assert summary(capsys, network())[-1].endswith("and more, of unknown shape")


def test_a_shared_weight_counts_once(capsys):
    layer = {"weight": mx.sym.var("w"), "num_hidden": 3, "no_bias": True}
    twice = mx.sym.FullyConnected(mx.sym.FullyConnected(mx.sym.var("x"), **layer), **layer)
    assert summary(capsys, twice, {"x": (1, 3)})[-1] == "Total params: 9"


def test_missing_ops_are_listed_and_names_cannot_steer_the_terminal(capsys):
    document = graph(variable("\x1b[2J\u202e"), call("New\x07", "a\nb", 0))
    lines = summary(capsys, mx.sym.load_json(json.dumps(document)))
    assert all(line.isprintable() for line in lines)
    assert lines[1].startswith(r"\x1b[2J\u202e(null)")
    assert lines[-1] == r"Missing ops: New\x07"


def test_plot():
    source = mx.viz.plot_network(network(), shape={"data": (1, 2, 8, 8)}, dtype={"data": "float16"})
    assert r'n1 [label="conv\nConvolution\nkernel=(3, 3)\nnum_filter=4"' in source.source
    assert 'n0 -> n1 [label="2x8x8 float16"]' in source.source
    assert source.source.count("->") == 4
    whole = mx.viz.plot_network(network(), hide_weights=False, node_attrs={"shape": "egg"})
    assert whole.source.count("shape=egg") == 10


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ('a"]; evil [label="', r'"a\"]; evil [label=\""'),
        ("<b>bold</b>", '"<b>bold</b>"'),
        ("end\\", r'"end\\"'),
        (r"\N&lt;", r'"\\N&amp;lt;"'),
        ("a:port\n", r'"a:port\\n"'),
    ],
)
def test_names_stay_text_in_a_plot(name, label):
    source = mx.viz.plot_network(mx.sym.relu(mx.sym.var(name), name=name)).source
    assert f"\tn0 [label={label} " in source
    assert "\tn0 -> n1\n" in source


@pytest.mark.parametrize(
    ("show", "keywords", "message"),
    [
        ("print_summary", {"shape": {"dta": (1, 2)}}, "did you mean 'data'"),
        ("print_summary", {"positions": [0.5, 1]}, "4 rising numbers"),
        ("plot_network", {"shape": (1, 2)}, "must be a dict"),
        ("plot_network", {"save_format": "paper"}, "save_format"),
    ],
)
def test_bad_options(show, keywords, message):
    with pytest.raises(mx.OpregError, match=message):
        getattr(mx.viz, show)(network(), **keywords)
