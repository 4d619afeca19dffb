"""An integer that a float would change is kept, or the user is told."""

import operator

import numpy as np
import pytest

import nd
import opreg
import sym

WIDE, HIGH = 2**53 + 1, 2**24 + 1
IDS = [WIDE - 1, WIDE, -WIDE, 3]
OPERATORS = ["add", "sub", "mod", "eq", "ne", "lt", "le", "gt", "ge"]


def int64(values):
    return nd.array(values, dtype="int64")


def listed(array):
    return array.asnumpy().ravel().tolist()


def told(text="cannot hold the integer"):
    return pytest.warns(opreg.OpregWarning, match=text)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("number", [WIDE, np.int64(-WIDE)])
def test_a_number_keeps_its_bits_in_both_fronts(name, number):
    function = getattr(operator, name)
    for formula in (lambda x: function(x, number), lambda x: function(int(number), x)):
        graph = sym.load_json(formula(sym.var("x")).tojson())
        expected = [int(formula(each)) for each in IDS]
        assert listed(formula(int64(IDS))) == listed(graph.eval(x=int64(IDS))[0]) == expected


def test_so_it_does_in_place_and_in_functions():
    array = same = int64([1, 2])
    array *= WIDE
    assert listed(same) == [WIDE, 2 * WIDE]
    assert listed(nd.minimum(array, WIDE + 2)) == [WIDE, WIDE + 2]
    assert listed(int64([0]) + (2**63 - 1)) == [2**63 - 1]
    with pytest.raises(ValueError, match=f"int32 cannot hold {WIDE}"):
        nd.ones(1, dtype="int32") + WIDE


def test_beside_floats_a_number_is_rounded_as_ever():
    x = nd.ones(1, dtype="float64")
    assert listed(x * 10**23) == listed((sym.var("x") * 10**23).eval(x=x)[0]) == [1e23]


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize(
    ("number", "dtype"), [(HIGH, "float32"), (-2049, "float16"), (WIDE, "float64")]
)
def test_a_symbol_of_floats_reports_a_number_that_it_rounds(name, number, dtype):
    function, x = getattr(operator, name), sym.var("x")
    for graph in (function(x, number), function(number, x)):
        with told(f"{dtype} cannot hold the integer {number}"):
            sym.load_json(graph.tojson()).eval(x=nd.ones(1, dtype=dtype))


@pytest.mark.filterwarnings("error")
def test_a_symbol_is_silent_where_an_array_is():
    x = sym.var("x")
    assert listed((x * HIGH / HIGH + float(HIGH) + 2**30).eval(x=nd.ones(1))[0]) == [2**30 + 2**24]
    assert listed((x + HIGH).eval(x=nd.ones(1, dtype="float64"))[0]) == [HIGH + 1]


def test_a_number_outside_a_narrow_type_still_compares():
    assert listed(nd.array([44], dtype="int8") == 300) == [0]
    assert listed(nd.array([4], dtype="uint8") > -1) == [1]
    assert listed(nd.array([4], dtype="int32") < 2**31) == [1]
    assert listed(int64(IDS).clip(-np.inf, 1e30)) == IDS


def test_ops_that_make_arrays_keep_integers():
    assert listed(sym.full(1, WIDE, "int64").eval()[0]) == [WIDE]
    assert listed(nd.one_hot(nd.zeros(1), 2, WIDE, -WIDE, "int64")) == [WIDE, -WIDE]
    for bounds in [(WIDE, WIDE + 3), (WIDE, -WIDE, -WIDE + 1), (5, 0), (7,)]:
        graph = sym.load_json(sym.arange(*bounds, dtype="int64").tojson())
        assert listed(nd.arange(*bounds, dtype="int64")) == list(range(*bounds))
        assert listed(graph.eval()[0]) == list(range(*bounds))


def test_a_mean_of_integers_is_exact():
    assert listed(int64([[WIDE, WIDE + 1], [-WIDE, -WIDE - 1]]).mean(1)) == [WIDE, -WIDE]


def test_sparse_products_keep_integers():
    ids, eye = int64(IDS).reshape(2, 2), nd.eye(2, dtype="int64")
    assert listed(nd.dot(ids.tostype("csr"), eye)) == IDS
    assert listed(nd.dot(eye.tostype("csr"), ids)) == IDS


@pytest.mark.parametrize(
    "call",
    [
        lambda: nd.array(np.array([HIGH], "float64")),
        lambda: int64([HIGH]).copyto(nd.zeros(1)),
        lambda: nd.zeros(2).__setitem__(..., [1.0, float(HIGH)]),
        lambda: sym.var("x").simple_bind(x=(1,)).forward(x=nd.array([HIGH], dtype="float64")),
        lambda: nd.zeros(1) + HIGH,
        lambda: nd.array([HIGH - 1]) == HIGH,
        lambda: nd.arange(HIGH - 1, HIGH + 1),
        lambda: sym.full(1, HIGH).eval(),
    ],
)
def test_an_integer_that_changes_gets_a_warning(call):
    with told():
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: nd.array([3e9], dtype="int32"),
        lambda: nd.arange(200, dtype="int8"),
        lambda: nd.arange(2050).argmax(dtype="float16"),
        lambda: (-nd.arange(2050)).argmin(dtype="float16"),
        lambda: nd.arange(2050).argsort(dtype="float16"),
        lambda: nd.arange(2050).topk(dtype="float16"),
        lambda: nd.arange(2050).topk(ret_typ="both", dtype="float16"),
        lambda: (nd.arange(200) == 199).astype("int8")[None].argmax_channel(),
        lambda: int64([300]).copyto(nd.zeros(1, dtype="int8")),
    ],
)
def test_an_index_that_would_change_or_an_integer_that_would_wrap_is_refused(call):
    with pytest.raises(opreg.OpregError, match="cannot hold the integer"):
        call()


@pytest.mark.parametrize(
    "use",
    [
        lambda table, ids: nd.Embedding(ids, table, *table.shape),
        lambda table, ids: table.take(ids),
        lambda table, ids: table[:5].take(ids, mode="wrap"),
        lambda table, ids: table[ids],
        lambda table, ids: table.reshape(1, -1).pick(ids),
        lambda table, ids: nd.gather_nd(table, ids.reshape(1, 1)),
        lambda table, ids: nd.one_hot(ids, len(table)),
        lambda table, ids: nd.sparse.retain(table, ids),
        lambda table, ids: nd.sparse.row_sparse_array(([[1]], ids), shape=table.shape),
    ],
)
@pytest.mark.parametrize(("dtype", "first"), [("float32", 2**24), ("float16", 2048)])
def test_a_float_that_may_have_been_rounded_is_no_index(use, dtype, first):
    table = nd.zeros((first + 2, 1))
    with pytest.raises(opreg.OpregError, match=f"{first} may have been rounded.*dtype='int64'"):
        use(table, nd.array([first], dtype=dtype))
    if dtype == "float16":
        below = use(table, nd.array([first - 1], dtype=dtype))
        assert listed(below) == listed(use(table, int64([first - 1])))


def test_argmax_refuses_only_an_index_that_changes():
    data = nd.zeros(HIGH + 1, dtype="int8")
    assert listed(data.argmax()) == [0]
    data[HIGH] = 1
    with pytest.raises(opreg.OpregError, match=f"float32 cannot hold the integer {HIGH}"):
        data.argmax()
    assert listed(data.argmax(dtype="int64")) == [HIGH]


def test_what_must_pass_through_float64_says_so():
    with told("taken as the nearest float"):
        int64(IDS).clip(0, WIDE)
    with told("read as float64"):
        nd.array([WIDE, 0.5], dtype="float64")
    assert listed(int64([WIDE, 1.0])) == [WIDE, 1]


def test_ordinary_floats_get_no_warning():
    array = nd.array([HIGH, 0.5])
    array[:] = array / HIGH + float(HIGH) + 2**30
    array[:] = 1e12
    array[:] = [1e30, np.nan]
    assert listed(nd.array([1e30, 1])) == [float(np.float32(1e30)), 1]
    assert listed(nd.array([HIGH], dtype="float32")) == [HIGH - 1]
