"""Checkpoints, and the optimizer states beside them."""

import collections
import pickle

import numpy as np
import pytest

import opreg as mx
from tests.sym.module.problem import MOMENTUM, POINTS, batches, trained, values


@pytest.fixture
def saved(tmp_path):
    """A trained Module, and the prefix of its checkpoint for epoch 2."""
    module = trained(2)
    module.save_checkpoint(tmp_path / "net", 2, save_optimizer_states=True)
    return module, tmp_path / "net"


def test_files_and_arrays_have_mxnets_names(saved):
    module, prefix = saved
    names = sorted(path.name for path in prefix.parent.iterdir())
    assert names == ["net-0002.params", "net-0002.states", "net-symbol.json"]
    assert {"arg:top_bias", "aux:norm_moving_var"} < mx.nd.load(f"{prefix}-0002.params").keys()
    symbol, args, aux = mx.model.load_checkpoint(prefix, 2)
    assert symbol.tojson() == module.symbol.tojson()
    assert list(aux) == symbol.list_auxiliary_states()
    np.testing.assert_equal({k: a.asnumpy() for k, a in (args | aux).items()}, values(module))


def test_training_resumes_exactly(saved):
    resumed = mx.mod.Module.load(saved[1], 2, load_optimizer_states=True)
    resumed.fit(batches(), optimizer_params=MOMENTUM, begin_epoch=2, num_epoch=4)
    np.testing.assert_equal(values(resumed), values(trained(4)))


def test_states_of_another_save_are_refused(saved):
    trained(3).save_checkpoint(saved[1], 2)
    with pytest.raises(mx.OpregError, match="saved with other parameters"):
        mx.mod.Module.load(saved[1], 2, load_optimizer_states=True)


def test_arrays_that_the_graph_lacks_reach_the_next_checkpoint(saved):
    symbol, args, aux = mx.model.load_checkpoint(saved[1], 2)
    mx.model.save_checkpoint(saved[1], 3, symbol, {**args, "old_weight": mx.nd.ones(1)}, aux)
    module = mx.mod.Module.load(saved[1], 3)
    module.fit(batches(), num_epoch=1)
    module.save_checkpoint(saved[1], 4)
    assert mx.model.load_params(saved[1], 4)[0]["old_weight"].asscalar() == 1


def test_prediction_needs_no_label_names(saved):
    module, prefix = saved
    loaded = mx.mod.Module.load(prefix, 2, label_names=None)
    loaded.bind([("data", (1, 4))], for_training=False)
    assert values(loaded).keys() == values(module).keys()
    assert (loaded.predict(POINTS).asnumpy() == module.predict(POINTS).asnumpy()).all()


def test_prediction_as_mxnets_tutorial_has_it(saved):
    symbol, args, aux = mx.model.load_checkpoint(saved[1], 2)
    loaded = mx.mod.Module(symbol=symbol, context=mx.cpu(), label_names=None)
    shapes = [("data", POINTS.shape)]
    loaded.bind(for_training=False, data_shapes=shapes, label_shapes=loaded._label_shapes)
    loaded.set_params(args, aux, allow_missing=True)
    loaded.forward(collections.namedtuple("Batch", ["data"])([mx.nd.array(POINTS)]))
    assert (loaded.get_outputs()[0].asnumpy() == saved[0].predict(POINTS).asnumpy()).all()


def test_pickled_states_are_refused_with_the_reason(saved):
    module, prefix = saved
    path = prefix.with_name("net-0002.states")
    path.write_bytes(pickle.dumps({0: None}))
    message = r"net-0002\.states.*pickle.*run any code"
    with pytest.raises(mx.OpregError, match=message):
        mx.mod.Module.load(prefix, 2, load_optimizer_states=True)
    with pytest.raises(mx.OpregError, match=message):
        module.load_optimizer_states(path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([mx.nd.ones(1)], "its arrays have no names"),
        ({"0.weight": mx.nd.ones(1)}, "neither 'arg:' nor 'aux:'"),
    ],
)
def test_other_arrays_are_no_checkpoint(tmp_path, arrays, message):
    mx.nd.save(tmp_path / "net-0000.params", arrays)
    with pytest.raises(mx.OpregError, match=rf"net-0000\.params.*{message}"):
        mx.model.load_params(tmp_path / "net", 0)


def test_a_network_without_parameters(tmp_path):
    mx.model.save_checkpoint(tmp_path / "net", 0, mx.sym.var("data").relu(), {}, {})
    module = mx.mod.Module.load(tmp_path / "net", 0)
    module.bind([("data", (1, 2))], for_training=False)
    assert module.predict(np.array([[-1.0, 2.0]])).asnumpy().tolist() == [[0, 2]]


def test_a_missing_epoch_is_named(saved):
    with pytest.raises(mx.OpregError, match=r"net-0003\.params"):
        mx.model.load_checkpoint(saved[1], 3)
