"""Composition, attributes and inference."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nd
import opreg as mx
import sym


def test_inputs_left_out_become_variables_with_automatic_names():
    with mx.name.Prefix("net_"):
        net = sym.SoftmaxOutput(sym.FullyConnected(sym.var("x"), num_hidden=3), name="out")
    layer = "net_fullyconnected0"
    assert net.list_arguments() == ["x", f"{layer}_weight", f"{layer}_bias", "net_out_label"]
    assert net.get_internals()[f"{layer}_output"].get_children()[0].name == "x"
    assert net.infer_shape(x=(2, 5)) == ([(2, 5), (3, 5), (3,), (2,)], [(2, 3)], [])


def test_scopes_nest_and_reach_automatic_variables():
    with mx.AttrScope(lr_mult="2", __stage__="1"), mx.AttrScope(__stage__="2"):
        layer = sym.FullyConnected(num_hidden=3, name="fc", wd_mult=0)
    expected = {"__lr_mult__": "2", "__stage__": "2", "__wd_mult__": "0"}
    assert layer.attr_dict()["fc_weight"] == {**expected, "lr_mult": "2", "wd_mult": "0"}
    assert layer.attr("lr_mult") == "2"
    assert sym.var("later").list_attr() == {}


def test_partial_shapes_flow_both_ways():
    assert sym.flatten(sym.var("x")).infer_shape_partial(x=(0, 2, 3))[1] == [(0, 6)]
    total = sym.tanh(sym.var("x")) + sym.var("y")
    assert total.infer_shape(x=(2, 0), y=(0, 3)) == ([(2, 3), (2, 3)], [(2, 3)], [])
    assert total.infer_type(y="float64")[0] == [np.float64] * 2
    with pytest.warns(mx.OpregWarning, match="cannot infer the shape of x, y"):
        assert total.infer_shape(x=(2, 0)) == (None, None, None)


def test_storage_types():
    x, table = sym.var("x", stype="csr"), sym.var("table")
    rows = sym.Embedding(sym.var("ids"), table, input_dim=4, output_dim=2, sparse_grad=True)
    both = sym.Group([sym.dot(x, table, transpose_a=True), x * 2, sym.grad(rows, table)])
    assert both.infer_storage_type()[1] == ["row_sparse", "csr", "row_sparse"]


def test_a_failed_bind_names_the_node_the_conflict_and_the_unknown():
    net = sym.elemwise_add(sym.var("x"), sym.tanh(sym.var("y"), name="bent"), name="total")
    net = sym.Group([net, sym.var("loose")])
    with pytest.raises(ValueError) as caught:
        net.simple_bind(mx.cpu(), x=(2,), y=(3,))
    for part in ("node 'total'", "x (2,)", "bent_output (3,)", "still unknown: loose"):
        assert part in str(caught.value)
    with pytest.raises(ValueError, match="still unknown: loose"):
        net.simple_bind(mx.cpu(), x=(2,))
    with pytest.raises(ValueError, match="did you mean 'loose'"):
        net.simple_bind(mx.cpu(), x=(2,), lose=(1,))
    with pytest.raises(ValueError, match="no array is given for y, loose"):
        net.bind(mx.cpu(), {"x": nd.ones(2)})


def test_two_variables_with_one_name_are_one_argument():
    product = sym.var("x") * sym.var("x")
    assert product.list_arguments() == ["x"]
    executor = product.bind(mx.cpu(), [nd.array([3])], [nd.zeros(1)])
    executor.forward(is_train=True)
    executor.backward(nd.ones(1))
    assert executor.grad_dict["x"].asscalar() == 6
    assert sym.grad(product, "x").eval(x=nd.array([4]))[0].asscalar() == 8


def test_an_update_composes_and_agrees_with_nd():
    step = sym.signum_update(sym.var("w"), sym.var("g"), sym.var("mom"), lr=0.1, momentum=0.9)
    assert (step.list_arguments(), step.list_auxiliary_states()) == (["w", "g"], ["mom"])
    executor = step.simple_bind(mx.cpu(), w=(1,))
    assert_allclose(executor.forward(w=[1], g=[1])[0].asnumpy(), 0.9)
    assert_allclose(executor.aux_dict["mom"].asnumpy(), -0.1)
    assert executor.arg_dict["w"].asscalar() == 1
    with pytest.raises(mx.OpregError, match="signum_update has no gradient"):
        executor.backward(nd.ones(1))


def test_calling_a_symbol_replaces_variables_in_a_copy():
    outer = sym.var("x") * 2
    whole = outer(x=sym.var("raw") + 1, name="whole")
    assert (whole.name, outer.list_arguments()) == ("whole", ["x"])
    assert whole.eval(raw=nd.ones(1))[0].asscalar() == 4


def test_gradients_of_inner_values_and_of_gradients():
    x = sym.var("x")
    inner = x * x
    first, by_inner = sym.grad(inner * x, [x, inner])
    values = sym.Group([first, by_inner, sym.grad(first, x)]).eval(x=nd.array([2]))
    assert [value.asscalar() for value in values] == [12, 2, 12]
    with pytest.raises(ValueError, match="no argument 'y'"):
        sym.grad(inner, "y")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_copies(clone):
    assert_array_equal(clone(sym.var("x") + 1).eval(x=nd.ones(2))[0].asnumpy(), 2)


def test_bad_composition_is_refused():
    x = sym.var("x")
    with pytest.raises(TypeError, match="must be an array of this front, not NDArray"):
        sym.tanh(nd.ones(1))
    with pytest.raises(ValueError, match="has 2 outputs"):
        sym.tanh(sym.Group([x, x]))
    with pytest.raises(ValueError, match="needs a variable"):
        sym.tanh(x, out=x + 1)
    with pytest.raises(ValueError, match="needs a variable"):
        sym.signum_update(x, x, x + 1, lr=1)
    with pytest.raises(TypeError, match="no value to test"):
        bool(x == x)
