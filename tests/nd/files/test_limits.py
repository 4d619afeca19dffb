"""The limits that docs/files.md states: what is at one is read, and what is past it is refused."""

import json
import struct

import pytest

import opreg
import sym
from tests.nd.files.making import V2, call, graph, params_file, shape, variable

X = variable("x")


def loaded(*nodes, **more):
    return sym.load_json(json.dumps(graph(*nodes) | more))


def test_rank_of_an_array(load_bytes):
    def of_rank(rank):
        header = struct.pack("<Ii", V2, 0) + shape(*[1] * rank)
        return load_bytes(params_file(header + struct.pack("<3if", 1, 0, 0, 7)))[0]

    assert of_rank(32).shape == (1,) * 32
    with pytest.raises(opreg.OpregError, match=r"rank 33 .* outside \[0, 32\]"):
        of_rank(33)


def test_rank_of_a_variable():
    def of_rank(rank):
        return loaded(variable("x", __shape__=str((1,) * rank))).infer_shape()[1]

    assert of_rank(32) == [(1,) * 32]
    with pytest.raises(opreg.OpregError, match="up to 32 sizes, not 33"):
        of_rank(33)


def test_number_of_arrays(load_bytes):
    def claiming(count):
        load_bytes(struct.pack("<3Q", 0x112, 0, count) + b"\x7f" * (4 * count + 8))

    with pytest.raises(opreg.OpregError, match="array 0 of 1000000"):
        claiming(1_000_000)
    with pytest.raises(opreg.OpregError, match="1000000 arrays at most"):
        claiming(1_000_001)


def test_number_of_nodes():
    def claiming(count):
        sym.load_json(f'{{"heads": [0], "nodes": [{"0," * (count - 1)}0]}}')

    with pytest.raises(opreg.OpregError, match="node 0 must have an op"):
        claiming(2_000_000)
    with pytest.raises(opreg.OpregError, match="2000000 nodes at most"):
        claiming(2_000_001)


def test_nesting_of_json():
    def nested(levels):
        return loaded(variable("[" * 100), note=json.loads("[" * (levels - 1) + "]" * (levels - 1)))

    assert nested(64).name == "[" * 100
    with pytest.raises(opreg.OpregError, match="64 levels deep"):
        nested(65)


def test_inputs_of_one_op():
    concat = opreg.get_op("Concat")
    assert len(concat.inputs_for(concat.parse({"num_args": "100000"}))) == 100_000
    with pytest.raises(opreg.OpregError, match="100000"):
        concat.inputs_for(concat.parse({"num_args": "100001"}))


def test_text_of_a_tuple():
    def reshaped(text):
        return loaded(X, call("Reshape", "r", 0, shape=text)).infer_shape(x=(2, 3))[1]

    assert reshaped("(3," + "2)".rjust(100_000 - 3)) == [(3, 2)]
    with pytest.raises(opreg.OpregError, match="100000 characters, not 100001"):
        reshaped("(3," + "2)".rjust(100_001 - 3))
    with pytest.raises(opreg.OpregError, match="shape: expected"):
        reshaped("(" * 40_000 + "6" + ")" * 40_000)
