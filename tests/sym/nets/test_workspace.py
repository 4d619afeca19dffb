import numpy as np
import pytest

import nd
import opreg
import sym


def workspace(**blobs):
    ws = sym.Workspace()
    ws.update({name: nd.array(value) for name, value in blobs.items()})
    return ws


def values(ws, *names):
    return [ws[name].asnumpy().tolist() for name in names]


def test_each_op_sees_what_the_ones_before_it_wrote():
    net, ws = sym.Net(), workspace(a=[1], b=[10])
    net.elemwise_add(["a", "b"], "total")
    net.negative("b", "a")
    net.elemwise_mul(["total", "a"], "b")
    net.elemwise_add(["total", "total"], "total")
    ws.run(net)
    assert values(ws, "a", "b", "total") == [[-10], [-110], [22]]
    ws.run(net)
    assert values(ws, "a", "b", "total") == [[110], [-13200], [-240]]


def test_a_mutated_input_is_read_before_and_after_its_update():
    net, ws = sym.Net(), workspace(w=[1], g=[1], m=[4])
    net.negative("m", "before")
    net.signum_update(["w", "g", "m"], "w", lr=0.5, momentum=0.5)
    net.negative("m", "after")
    net.signum_update(["w", "g", "m"], "moved", lr=0.5, momentum=0.5)
    ws.run(net)
    assert values(ws, "before", "after", "m", "w", "moved") == [[-4], [-1.5], [0.25], [1.5], [2]]


def test_a_blob_of_slices_may_be_reused_once_its_update_has_run():
    net, ws = sym.Net(), workspace(u=[[0], [0]], v=[[0], [0]], a=[[1]], b=[[2]], ids=[1])
    for source, table in (("a", "u"), ("b", "v")):
        net.negative(source, "rows")
        net.negative(table, table)
        net.negative(table, table)
        net.sgd_update([table, sym.optim.GradientSlice("ids", "rows")], table, lr=1)
    ws.run(net)
    assert values(ws, "u", "v") == [[[0], [1]], [[0], [2]]]


def test_equal_results_get_arrays_of_their_own():
    net, ws = sym.Net(), workspace(w=[1, 2])
    net.zeros_like("w", "m")
    net.zeros_like("w", "v")
    ws.run(net)
    ws["m"][:] = 5
    assert values(ws, "m", "v") == [[5, 5], [0, 0]]


def test_two_names_for_one_array_see_each_others_writes():
    net, ws = sym.Net(), workspace(a=[3])
    ws["b"] = ws["a"]
    net.negative("a", "a")
    net.elemwise_add(["b", "b"], "c")
    ws.run(net)
    assert values(ws, "b", "c") == [[-3], [-6]]


def test_a_blob_may_change_its_shape():
    net, ws = sym.Net(), workspace(x=[[1, 2, 3]])
    net.transpose("x", "x")
    net.negative("x", "x")
    ws.run(net)
    assert values(ws, "x") == [[[-1], [-2], [-3]]]
    ws.run(net)
    assert values(ws, "x") == [[[1, 2, 3]]]


def test_a_net_is_bound_again_only_when_it_or_an_array_changes(monkeypatch):
    binds, bind = [], sym.Symbol.bind
    monkeypatch.setattr(sym.Symbol, "bind", lambda *args: binds.append(1) or bind(*args))
    net, ws = sym.Net(), sym.Workspace()
    net.negative("x", "y")

    def run(x):
        ws["x"] = x
        ws.run(net)
        return len(binds), *values(ws, "y")

    assert run(np.array([1.0])) == (1, [-1])
    assert run(np.array([2.0])) == (1, [-2])
    assert run(ws["x"]) == (1, [-2])
    assert run(np.array([1.0, 2.0])) == (2, [-1, -2])
    assert run(nd.array([3, 4])) == (3, [-3, -4])
    net.negative("y", "y")
    assert run(ws["x"]) == (4, [3, 4])


def test_feeding_numpy_leaves_a_shared_array_alone():
    ws, own = sym.Workspace(), nd.ones(2)
    ws["x"] = own
    ws["x"] = np.zeros(2, "float32")
    assert own.asnumpy().tolist() == [1, 1]


def test_a_blob_stands_for_a_parameter():
    net, ws = sym.Net(), workspace(w=[1], g=[1], rate=[0.25])
    net.sgd_update(["w", "g"], "w", lr=sym.Blob("rate"))
    ws.run(net)
    assert values(ws, "w") == [[0.75]]
    assert "w = sgd_update(w, g, rate)" in str(net)


@pytest.mark.parametrize(
    ("append", "message"),
    [
        (lambda net: net.negativ("x", "y"), "did you mean 'negative'"),
        (lambda net: net.negative(3, "y"), "named by a string"),
        (lambda net: net.negative("x", ["y", "z"]), "has 1 output"),
        (lambda net: net.elemwise_add("x", "y"), "rhs must be given"),
        (lambda net: net.sgd_update(["w", sym.optim.GradientSlice("i", "v")], "w"), "lr must be"),
    ],
)
def test_a_refused_op_is_not_appended(append, message):
    net = sym.Net("empty")
    with pytest.raises(opreg.OpregError, match=message):
        append(net)
    assert str(net) == "<Net empty: 0 ops>"


@pytest.mark.parametrize(
    ("other", "message"),
    [("wight", "there is no blob 'wight'; did you mean 'weight'"), ("long", r"\(3,\)")],
)
def test_a_net_that_does_not_fit_the_blobs_writes_nothing(other, message):
    net, ws = sym.Net(), workspace(weight=[1, 2], long=[1, 2, 3])
    net.negative("weight", "weight")
    net.elemwise_add(["weight", other], "sum")
    with pytest.raises(opreg.OpregError, match=message):
        ws.run(net)
    assert values(ws, "weight") == [[1, 2]]
    assert "sum" not in ws


def test_slices_of_any_length_need_no_new_binding(monkeypatch):
    net, space, bindings, bind = sym.Net(), sym.Workspace(), [], sym.Symbol.bind
    net.sgd_update(["w", sym.optim.GradientSlice("ids", "rows")], "w", lr=1)
    monkeypatch.setattr(sym.Symbol, "bind", lambda *given: bindings.append(1) or bind(*given))
    space["w"] = nd.zeros((4, 1))
    for count in (2, 0, 4, 1):
        space["ids"], space["rows"] = np.arange(count), nd.ones((count, 1))
        space.run(net)
    assert (space["w"].asnumpy().ravel().tolist(), len(bindings)) == ([-3, -2, -1, -1], 1)
    space["rows"] = nd.ones((2, 1))
    with pytest.raises(ValueError, match="not rows of a table"):
        space.run(net)


def test_slices_see_what_the_net_has_written_to_their_memory():
    net, space = sym.Net(), sym.Workspace()
    net.negative("x", "x")
    net.sgd_update(["w", sym.optim.GradientSlice("ids", "rows")], "w", lr=1)
    net.zeros_like("x", "x")
    space.update(w=nd.zeros((1, 1)), x=nd.ones((2, 1)), ids=np.array([0]), rows=nd.zeros((1, 1)))
    space.run(net)
    space["x"][:] = 5
    space["rows"] = space["x"][1:]
    space.run(net)
    assert space["w"].asscalar() == 5
