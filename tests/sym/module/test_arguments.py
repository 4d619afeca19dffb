"""What a Module is given is used, by name where it has one, or is refused."""

import numpy as np
import pytest

import opreg as mx
from tests.sym.module.problem import MOMENTUM, batches, network, trained, values

sym = mx.sym


class Unnamed(mx.io.ResizeIter):
    """Only the iterator knows the names, and not its batches."""

    def next(self):
        batch = super().next()
        return mx.io.DataBatch(batch.data, batch.label, batch.pad)


def test_inputs_go_by_name():
    module = mx.mod.Module(sym.var("x") / sym.var("d"), data_names=["x", "d"], label_names=None)
    module.bind([("x", (1, 1)), ("d", (1, 1))], for_training=False)
    module.init_params()
    data = mx.io.NDArrayIter({"x": np.array([[6.0]]), "d": np.array([[2.0]])})
    module.forward(next(data))
    assert module.get_outputs()[0].asscalar() == 3
    assert module.predict(data).asscalar() == module.predict(Unnamed(data, 1)).asscalar() == 3
    with pytest.raises(mx.OpregError, match="has x, y, not d, x"):
        module.reshape([("d", (1, 1)), ("x", (1, 1))])
        module.predict(mx.io.NDArrayIter({"x": np.ones((1, 1)), "y": np.ones((1, 1))}))


def test_a_metric_pairs_each_output_with_its_own_label():
    data = sym.var("data")
    heads = [sym.LinearRegressionOutput(k * data, name=n) for k, n in ((1, "z"), (5, "a"))]
    module = mx.mod.Module(sym.Group(heads), label_names=["a_label", "z_label"])
    ones = np.ones((2, 1), "float32")
    items = mx.io.NDArrayIter(ones, {"z_label": ones, "a_label": 5 * ones})
    module.bind(items.provide_data, items.provide_label[::-1], for_training=False)
    module.init_params()
    assert module.score(items, "mse") == [("mse", 0)]


@pytest.mark.parametrize("by_name", [True, False])
def test_force_init_starts_the_optimizer_again(by_name):
    schedule = mx.lr_scheduler.CosineScheduler(6, base_lr=0.1)
    options = {"optimizer": "adam", "optimizer_params": {"lr_scheduler": schedule}}
    options = options if by_name else {"optimizer": mx.optimizer.Adam(lr_scheduler=schedule)}
    module, folds = mx.mod.Module(network()), []
    for _ in range(2):
        mx.random.seed(0)
        module.fit(batches(), num_epoch=2, force_init=True, **options)
        folds.append(values(module))
    np.testing.assert_equal(*folds)


@pytest.mark.parametrize(
    "other",
    [
        {"optimizer": "adam"},
        {"optimizer": mx.optimizer.SGD()},
        {"optimizer_params": {"learning_rate": 0.01}},
        {"optimizer_params": {**MOMENTUM, "wd": 0.1}},
    ],
)
def test_a_second_fit_refuses_another_optimizer(other):
    module = trained(1)
    before, ones = values(module), {"top_bias": mx.nd.ones(3)}
    with pytest.raises(mx.OpregError, match="has an optimizer already"):
        module.fit(batches(), num_epoch=1, arg_params=ones, allow_missing=True, **other)
    np.testing.assert_equal(values(module), before)


def test_a_second_fit_takes_its_parameters():
    module, other = trained(1), trained(2)
    aux = values(module)["norm_moving_var"]
    module.fit(batches(), num_epoch=0, arg_params=other.get_params()[0])
    np.testing.assert_equal(values(module)["top_weight"], values(other)["top_weight"])
    np.testing.assert_equal(values(module)["norm_moving_var"], aux)


def test_an_optimizer_that_is_made_already_follows_names_and_multipliers():
    a, b, c = sym.var("a_weight", lr_mult=0), sym.var("b_weight"), sym.var("c_weight")
    module = mx.mod.Module(sym.MakeLoss(sym.var("data") * (a + b + c)), label_names=None)
    optimizer = mx.optimizer.SGD(learning_rate=1, param_idx2name={0: "c_weight"})
    optimizer.set_lr_mult({"c_weight": 3})
    items = mx.io.NDArrayIter(np.ones((1, 1), "float32"))
    module.fit(items, eval_metric="loss", optimizer=optimizer, initializer="zeros", num_epoch=1)
    assert [each.item() for each in values(module).values()] == [0, -1, -3]


def test_callbacks_see_the_arguments_of_fit():
    seen = []
    trained(1, batch_end_callback=lambda param: seen.append(dict(param.locals)))
    assert [each["nbatch"] for each in seen] == [0, 1, 2]
    assert seen[0]["optimizer_params"] is MOMENTUM
    assert seen[2]["data_batch"].pad == 2


def test_synchronized_batch_norm_is_not_trained_on_several_devices():
    net = sym.contrib.SyncBatchNorm(sym.var("data"), ndev=2, key="norm")
    module = mx.mod.Module(net, label_names=None, context=[mx.cpu(0), mx.cpu(1)])
    with pytest.raises(mx.OpregError, match="cannot pool"):
        module.bind([("data", (4, 1))])
    module.bind([("data", (4, 1))], for_training=False)
    module.init_params()
    with pytest.raises(mx.OpregError, match="cannot pool"):
        module.forward(mx.io.DataBatch([mx.nd.ones((4, 1))]), is_train=True)


def test_predict_joins_more_batches_than_one_op_takes(monkeypatch):
    monkeypatch.setattr("sym.module.replicas._JOINED_AT_ONCE", 3)
    module = mx.mod.Module(2 * sym.var("data"), label_names=None)
    module.bind([("data", (1,))], for_training=False)
    module.init_params()
    found = module.predict(mx.io.NDArrayIter(np.arange(28, dtype="float32")))
    assert found.asnumpy().tolist() == list(range(0, 56, 2))


def test_the_outputs_of_iter_predict_outlast_the_next_batch():
    module = trained(1)
    kept = [outputs[0] for outputs, _, _ in module.iter_predict(batches(11))]
    np.testing.assert_equal(
        mx.nd.concatenate(kept).asnumpy(), module.predict(batches(11)).asnumpy()
    )


def test_rows_are_not_pulled_by_ids_that_may_have_been_rounded():
    table = sym.var("w", shape=(2**25, 1), stype="row_sparse")
    module = mx.mod.Module(sym.MakeLoss(sym.sparse.dot(sym.var("data", stype="csr"), table)))
    module.bind([("data", (1, 2**25))])
    module.init_params(arg_params={"w": mx.nd.sparse.zeros("row_sparse", (2**25, 1))})
    module.init_optimizer(mx.kv.create())
    with pytest.raises(mx.OpregError, match="int64"):
        module.prepare(None, lambda batch: {"w": mx.nd.array([2.0**24])})


def test_a_pattern_or_a_method_for_biases_is_used():
    class Gated(mx.init.Zero):
        def _init_bias(self, name, array):
            array[:] = 3

    mixed = mx.init.Mixed(["top_bias", ".*"], [mx.init.Constant(2), mx.init.One()])
    found = values(trained(0, initializer=mixed))
    assert (found["top_bias"][0], found["low_bias"][0], found["low_weight"][0, 0]) == (2, 0, 1)
    assert values(trained(0, initializer=Gated()))["low_bias"][0] == 3
