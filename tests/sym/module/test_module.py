"""Module's steps and loops. The recorded cases compare its training with MXNet's."""

import logging
import re

import numpy as np
import pytest

import opreg as mx
from tests.sym.module.problem import CLASSES, MOMENTUM, POINTS, batches, network, trained, values


def bound(symbol=None, **options):
    module, data = mx.mod.Module(network() if symbol is None else symbol, **options), batches()
    module.bind(data.provide_data, data.provide_label)
    return module


def test_fit_learns_and_predict_leaves_out_the_padding():
    module = trained()
    predicted = module.predict(batches()).asnumpy()
    assert predicted.argmax(1).tolist() == CLASSES.tolist()
    assert module.score(batches(), "acc") == [("accuracy", 1)]
    for other in (module.predict(batches(5)), module.predict(POINTS)):
        np.testing.assert_allclose(other.asnumpy(), predicted, atol=1e-6)
    parts = module.predict(batches(), merge_batches=False)
    assert [len(output) for (output,) in parts] == [8, 8, 6]
    assert len(module.predict(batches(), num_batch=1)) == 8


def test_score_leaves_out_the_padding():
    labels = np.where(np.arange(22) < 2, 2, CLASSES)  # The two wrong ones also fill the last batch.
    assert trained().score(mx.io.NDArrayIter(POINTS, labels, 8), "acc") == [("accuracy", 20 / 22)]


def test_a_step_is_gradient_descent_on_the_batchs_mean():
    line = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, name="line")
    module = mx.mod.Module(
        mx.sym.LinearRegressionOutput(line, name="softmax"), fixed_param_names=["line_bias"]
    )
    module.bind([("data", (22, 4))], [("softmax_label", (22,))], inputs_need_grad=True)
    module.init_params(mx.init.One())
    module.init_optimizer(optimizer_params={"learning_rate": 0.5})
    module.forward_backward(next(batches(22)))
    module.update()
    errors = POINTS.sum(1) - CLASSES
    np.testing.assert_allclose(values(module)["line_weight"][0], 1 - errors @ POINTS / 44, 1e-5)
    assert values(module)["line_bias"] == 0
    np.testing.assert_allclose(module.get_input_grads()[0].asnumpy()[:, 0], errors, 1e-5)


def test_a_second_fit_goes_on_where_the_first_ended():
    module = trained(2)
    module.fit(batches(), optimizer_params=MOMENTUM, begin_epoch=2, num_epoch=4)
    np.testing.assert_equal(values(module), values(trained(4)))


def test_batches_of_another_size_train_the_same_parameters():
    module = trained(1)
    before = values(module)["top_weight"]
    module.forward_backward(next(batches(20)))
    module.update()
    assert module.output_shapes == [("softmax_output", (20, 3))]
    after = values(module)["top_weight"]
    module.forward(next(batches()))
    assert (values(module)["top_weight"] == after).all()
    assert (after != before).all()


@pytest.mark.parametrize(("budget", "kept"), [(1 << 30, 4), (0, 1)])
def test_executors_for_other_sizes_are_kept_within_a_budget(budget, kept, monkeypatch):
    monkeypatch.setattr("sym.module.network._KEPT_BYTES", budget)
    module = trained(1)
    for size in range(2, 8):
        module.forward(next(batches(size)))
    assert len(module._bound) == kept


def test_callbacks_and_the_log(caplog):
    steps, epochs = [], []
    with caplog.at_level(logging.INFO):
        module = trained(
            2,
            eval_data=batches(11),
            batch_end_callback=lambda step: steps.append((step.epoch, step.nbatch)),
            epoch_end_callback=[lambda epoch, symbol, args, aux: epochs.append(args)],
        )
    assert steps == [(epoch, number) for epoch in range(2) for number in range(3)]
    first, last = (args["top_weight"].asnumpy() for args in epochs)
    assert (first != last).all()
    assert (last == values(module)["top_weight"]).all()
    assert "Epoch[1] Train-accuracy=" in caplog.text
    assert "Epoch[1] Validation-accuracy=" in caplog.text


def test_mxnets_callbacks_log_and_save(caplog, tmp_path):
    with caplog.at_level(logging.INFO):
        module = trained(
            2,
            eval_data=batches(),
            batch_end_callback=[mx.callback.Speedometer(8, 2), mx.callback.log_train_metric(3)],
            epoch_end_callback=mx.callback.do_checkpoint(tmp_path / "net", period=2),
            eval_end_callback=mx.callback.LogValidationMetricsCallback(),
        )
    assert re.search(r"Epoch\[1\] Batch \[0-2\]\tSpeed: [\d.]+ samples/sec\taccuracy=", caplog.text)
    assert "Iter[1] Batch[0] Train-accuracy=" in caplog.text
    assert caplog.text.count("Validation-accuracy=") == 4
    assert "nan" not in caplog.text  # The epoch's own line outlasts the Speedometer's reset.
    assert [path.name for path in tmp_path.glob("*.params")] == ["net-0002.params"]
    loaded = bound()
    loaded.load_params(tmp_path / "net-0002.params")
    np.testing.assert_equal(values(loaded), values(module))
    mx.callback.module_checkpoint(module, tmp_path / "whole", 1, True)(0)
    assert (tmp_path / "whole-0001.states").exists()


def test_devices_share_a_batch_of_any_size_and_accumulate_once():
    net = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, name="top")
    found = []
    for context in (mx.cpu(), [mx.cpu(0), mx.cpu(1)]):
        module = mx.mod.Module(net, label_names=None, context=context)
        module.bind([("data", (8, 4))], inputs_need_grad=True, grad_req={"top_weight": "add"})
        module.init_params(mx.init.One())
        module.init_optimizer()
        for size in (8, 5):
            module.forward(mx.io.DataBatch([mx.nd.array(POINTS[:size])]))
            module.backward([mx.nd.array(POINTS[:size, :3])])
        module.update()
        found.append([values(module)["top_weight"], module.get_input_grads()[0].asnumpy()])
    for alone, shared in zip(*found, strict=True):
        np.testing.assert_allclose(shared, alone, 1e-5)


def test_pulled_rows_serve_one_batch_and_the_parameter_stays_whole():
    table = mx.sym.var("w_weight", shape=(4, 1), stype="row_sparse")
    module = mx.mod.Module(mx.sym.broadcast_add(mx.sym.var("data"), table.sum()), label_names=None)
    module.bind([("data", (1,))])
    module.init_params(mx.init.One())
    module.init_optimizer(mx.kv.create())
    module.prepare(None, lambda batch: {"w_weight": mx.nd.array([[3, 1, 3]])})
    assert values(module)["w_weight"].sum() == 4
    assert module.predict(np.zeros(1)).asscalar() == 4
    two_rows = lambda batch: {"w_weight": mx.nd.array([3, 1])}  # noqa: E731
    assert module.predict(np.zeros(1), sparse_row_id_fn=two_rows).asscalar() == 2
    module.forward(mx.io.DataBatch([mx.nd.zeros(1)]))
    assert module.get_outputs()[0].asscalar() == 4


def test_the_progress_bar_is_for_terminals_unless_asked_for(capsys):
    trained(1)
    assert capsys.readouterr() == ("", "")
    trained(1, progress=True)
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("epoch 0", "3/3", "accuracy="))


def test_ids_reach_an_embedding_as_integers():
    table = mx.sym.Embedding(mx.sym.var("data"), input_dim=2**24 + 2, output_dim=1, name="table")
    module, ids = mx.mod.Module(table), mx.io.NDArrayIter(np.array([2**24 + 1]))
    module.bind(ids.provide_data, for_training=False)
    weight = mx.nd.zeros((2**24 + 2, 1))
    weight[-1] = 5
    module.set_params({"table_weight": weight}, {})
    assert module.predict(ids).asnumpy().tolist() == [[5]]


def test_integer_pixels_become_floats_for_a_layer():
    module, pixels = trained(1), mx.io.NDArrayIter(np.ones((3, 4), "uint8"), batch_size=3)
    wanted = module.predict(np.ones((3, 4), "float32")).asnumpy()
    module.bind(pixels.provide_data, for_training=False, force_rebind=True)
    np.testing.assert_allclose(module.predict(pixels).asnumpy(), wanted, atol=1e-6)


def test_set_params_takes_all_or_nothing():
    module = trained(1)
    before, (args, aux) = values(module), module.get_params()
    args["low_weight"][:] = 9
    with pytest.raises(mx.OpregError, match="top_bias"):
        module.set_params({**args, "top_bias": mx.nd.zeros(4)}, aux)
    with pytest.raises(mx.OpregError, match="no value for .*norm_moving_mean"):
        module.set_params(args, {})
    np.testing.assert_equal(values(module), before)
    some = {"low_weight": args["low_weight"], "spare": 1}
    with pytest.raises(mx.OpregError, match="no parameter spare"):
        module.set_params(some, {}, allow_missing=True)
    module.set_params(some, {}, allow_missing=True, allow_extra=True)
    np.testing.assert_equal(values(module), {**before, "low_weight": np.full((5, 4), 9)})


def test_training_without_labels_is_refused():
    for label_names in (["softmax_label"], None):
        module = bound(label_names=label_names)
        module.init_params()
        with pytest.raises(mx.OpregError, match="backward.* needs .*softmax_label"):
            module.forward_backward(mx.io.DataBatch([mx.nd.ones((8, 4))]))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: mx.mod.Module(network(), ["date"]), "data_names: .*date"),
        (lambda: mx.mod.Module(network(), "data"), "must be a list of names"),
        (lambda: mx.mod.Module(network(), work_load_list=[1, 2]), "1 devices for 2 work loads"),
        (lambda: bound(context=[mx.cpu()] * 9), "batch of 8 leaves one of 9 devices no item"),
        (lambda: trained(0).set_states([mx.nd.ones(1)]), "0 states or one value"),
        (lambda: mx.mod.Module(network()).init_params(), r"call bind\(\) first"),
        (lambda: mx.mod.Module(network()).bind([("x", (2, 4))]), r"names \['x'\]"),
        (lambda: mx.mod.Module(network()).fit(batches()), "num_epoch"),
        (lambda: bound().predict(batches()), r"call init_params\(\)"),
        (lambda: trained(0).predict(np.ones((2, 5))), "needs other shapes for .*low_weight"),
        (lambda: bound().bind([("data", (3, 4))]), "force_rebind=True"),
        (lambda: trained(0).init_params(mx.init.One()), "force_init=True"),
        (lambda: trained(0).init_optimizer(optimizer="adam"), "another optimizer"),
        (lambda: trained(0).get_input_grads(), "inputs_need_grad=True"),
        (lambda: trained(0, kvstore="dist_async"), "dist_async"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(mx.OpregError, match=message):
        attempt()
