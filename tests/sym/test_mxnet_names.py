"""test_utils, and the small names that MXNet's scripts use."""

from itertools import count

import numpy as np
import pytest

import opreg as mx
from opreg import nd, sym
from opreg import test_utils as utils

X, VALUES = sym.var("x"), np.array([1.0, 2.0])


@pytest.mark.parametrize(
    "check",
    [
        lambda k: utils.assert_almost_equal(nd.array(VALUES), k * VALUES + 5e-4),
        lambda k: utils.assert_almost_equal(np.array([2**60]), np.array([2**60 - 1 + k])),
        lambda k: utils.assert_allclose(np.ones((2, 2)), np.ones(2 * k)),
        lambda k: utils.assert_almost_equal_ignore_nan(np.array([np.nan, k]), np.array([5.0, 1])),
        lambda k: utils.retry(2)(lambda tries: utils.assert_allclose(next(tries), k))(count()),
        lambda k: utils.assert_allclose(utils.assign_each(VALUES, lambda x: x * k), VALUES),
        lambda k: utils.assert_allclose(utils.assign_each2(VALUES, [k, k], pow), VALUES),
        lambda k: utils.assert_allclose(utils.np_reduce(np.eye(k), (0, -1), True, np.sum), [[1]]),
        lambda k: utils.assert_allclose(utils.create_sparse_array_zd((2, 2), "csr", 1, k), 1),
        lambda k: utils.assert_exception(lambda: 1 / (k - 1), ZeroDivisionError),
        lambda k: utils.check_symbolic_forward(X * k, [VALUES], [VALUES]),
        lambda k: utils.check_symbolic_backward(X * k, {"x": VALUES}, [VALUES], [VALUES]),
        lambda k: utils.check_symbolic_backward(
            X * k, [VALUES], [VALUES], [VALUES], grad_req="add"
        ),
        lambda k: utils.check_numeric_gradient(X * X + (k - 1) * sym.BlockGrad(X), [VALUES]),
        lambda k: utils.compare_optimizer(
            mx.optimizer.SGD(learning_rate=k), mx.optimizer.SGD(learning_rate=1), (3, 2), "float32"
        ),
    ],
)
def test_each_check_passes_what_is_right_and_fails_what_is_not(check):
    np.random.seed(0)
    check(1)
    with pytest.raises(AssertionError):
        check(2)


@pytest.mark.parametrize("stype", ["row_sparse", "csr"])
def test_random_arrays_have_the_density_asked_for(stype):
    np.random.seed(0)
    array = utils.rand_ndarray((400, 3), stype, 0.25, "float64", modifier_func=lambda x: -1 - x)
    assert (array.stype, array.dtype) == (stype, np.float64)
    assert (array.asnumpy() < 0).mean() == pytest.approx(0.25, abs=0.06)
    assert utils.same_array(array, array.detach())
    assert not utils.same_array(array, array.copy())


def test_zipfian_candidates_come_as_often_as_expected():
    mx.random.seed(0)
    from_graph = sym.Group(sym.contrib.rand_zipfian(X, 20_000, 5)).eval(x=nd.arange(5))
    for drawn, of_true, of_drawn in (nd.contrib.rand_zipfian(nd.arange(5), 20_000, 5), from_graph):
        np.testing.assert_allclose(np.bincount(drawn.asnumpy()), of_true.asnumpy(), 0.06)
        np.testing.assert_array_equal(of_drawn.asnumpy(), of_true.asnumpy()[drawn.asnumpy()])


def test_an_op_of_mxnets_is_told_from_a_misspelling():
    for attempt in (
        lambda: sym.RNN,
        lambda: nd.contrib.box_nms,
        lambda: mx.get_op("_linalg_potrf"),
        lambda: sym.load_json(sym.sin(X).tojson().replace('"sin"', '"RNN"')).eval(x=nd.ones(1)),
    ):
        with pytest.raises(RuntimeError, match="MXNet has that op, but opreg does not"):
            attempt()
    with pytest.raises(AttributeError, match="did you mean 'LRN'"):
        _ = sym.LRM


def test_the_hosts_names_and_the_default_device():
    assert mx.cpu_pinned(1) == mx.cpu_shared() == mx.Context("cpu_shared") == mx.Context(mx.cpu())
    with mx.cpu():
        utils.set_default_context(mx.gpu(1))
        assert mx.Context.default_ctx == mx.current_context() == mx.gpu(1)
    assert utils.default_context() == mx.cpu()


def test_arrays_load_from_bytes(tmp_path):
    nd.save(tmp_path / "arrays", {"a": nd.array(VALUES)})
    data = (tmp_path / "arrays").read_bytes()
    assert utils.same(nd.load_frombuffer(data)["a"], VALUES)
    with pytest.raises(mx.MXNetError):
        nd.load_frombuffer(data[:-10])


def test_a_star_import_brings_what_mxnets_does():
    names = {}
    exec("from opreg.test_utils import *", names)
    assert (names["mx"], names["np"], names["rand_ndarray"]) == (mx, np, utils.rand_ndarray)


def test_load_takes_what_a_file_has_and_initializes_the_rest(tmp_path):
    nd.save(tmp_path / "old", {"arg:a_weight": nd.array(VALUES)})
    initializer, arrays = mx.init.Load(tmp_path / "old", mx.init.One()), nd.zeros((2, 2))
    initializer("a_weight", arrays[0])
    initializer("b_weight", arrays[1])
    assert arrays.asnumpy().tolist() == [[1, 2], [1, 1]]
    with pytest.raises(AssertionError, match=r"a_weight has shape \(2, 2\)"):
        initializer("a_weight", arrays)
    with pytest.raises(AssertionError, match="no value for b_weight"):
        mx.init.Load({})("b_weight", arrays)


def test_a_progress_bar_and_an_iterators_arrays(caplog):
    batches = mx.io.NDArrayIter(VALUES, -VALUES)
    assert [(name, a.asnumpy().tolist()) for name, a in batches.data + batches.label] == [
        ("data", [1, 2]),
        ("softmax_label", [-1, -2]),
    ]
    with caplog.at_level("INFO"):
        mx.callback.ProgressBar(4, 8)(mx.model.BatchEndParam(0, 1, None, None))
    assert caplog.messages == ["[==------] 25%\r"]


def table_module(**options):
    module = mx.mod.Module(sym.var("w", shape=(2, 1), stype="row_sparse") * X, ["x"], None)
    module.bind([("x", (2, 1))], **options)
    return module


def test_pulled_rows_are_current_and_a_stores_own_key_comes_first():
    module, store, batch = table_module(), mx.kv.create(), mx.io.DataBatch([nd.ones((2, 1))])
    module.set_params({"w": nd.ones((2, 1))}, {})
    module.init_optimizer(store)
    weights, out = module._exec_group.param_arrays[0], nd.zeros((2, 1))
    store.row_sparse_pull("w", weights, row_ids=nd.array([1]))
    table_module(shared_module=module).set_params({"w": nd.full((2, 1), 3)}, {})
    assert module.predict(batch.data[0]).asnumpy().tolist() == [[3], [3]]
    store.row_sparse_pull("w", weights, row_ids=nd.array([1]))
    weights[0][:] = 4
    module.forward(batch)
    assert module.get_outputs()[0].asnumpy().tolist() == [[0], [4]]
    store.pull("w", out)
    assert out.asnumpy().tolist() == [[4], [4]]
    store.init("w", nd.ones((2, 1)))
    store.pull("w", out)
    assert out.asnumpy().tolist() == [[1], [1]]


def test_a_shared_module_must_have_the_parameters():
    with pytest.raises(AssertionError, match="init_params"):
        table_module(shared_module=table_module())
    other = mx.mod.Module(X * 2, ["x"], None)
    other.bind([("x", (1,))])
    other.init_params()
    with pytest.raises(ValueError, match="shared_module has no parameter"):
        table_module(shared_module=other)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda module: module.fit(None), "num_epoch"),
        (lambda module: module.set_states(), "one value"),
        (lambda module: module.get_input_grads(), "inputs_need_grad"),
        (lambda module: module.update(), "init_optimizer"),
        (lambda module: mx.io.DataBatch(nd.ones(1)), "list of arrays"),
        (lambda module: mx.metric.create(3), "metric's name"),
    ],
)
def test_misuse_is_an_assertion_error_too_as_in_mxnet(call, cause):
    module = table_module()
    module.init_params(mx.init.Zero(), {"w": nd.ones((2, 1))})
    with pytest.raises(AssertionError, match=cause):
        call(module)
