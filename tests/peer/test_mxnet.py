"""Checkpoints go both ways between opreg and real MXNet, if OPREG_MXNET_PYTHON names its Python."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import opreg as mx

PYTHON = os.environ.get("OPREG_MXNET_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="OPREG_MXNET_PYTHON is not set")


def in_mxnet(job, prefix, *arguments):
    """What MXNet predicts."""
    script = Path(__file__).with_name("in_mxnet.py")
    subprocess.run([PYTHON, script, job, prefix, *map(str, arguments)], check=True)
    return np.load(f"{prefix}-output.npy")


def test_mxnet_predicts_the_same_from_a_checkpoint_trained_here(tmp_path):
    rng, sym, prefix = np.random.default_rng(0), mx.sym, tmp_path / "net"
    classes = rng.integers(3, size=96)
    images = rng.normal(size=(96, 3, 8, 8)).astype("float32")
    images[np.arange(96), classes] += 1

    net = sym.Convolution(sym.var("data"), kernel=(3, 3), pad=(1, 1), num_filter=8)
    net = sym.LeakyReLU(sym.BatchNorm(net, fix_gamma=False), act_type="prelu")
    net = net + sym.Convolution(net, kernel=(3, 3), pad=(1, 1), num_filter=8, num_group=8) * 0.5
    net = sym.Dropout(sym.Pooling(net, kernel=(2, 2), stride=(2, 2)), p=0.1)
    net = sym.SoftmaxOutput(sym.FullyConnected(net, num_hidden=3), name="softmax")

    mx.random.seed(0)
    module, batches = mx.mod.Module(net), mx.io.NDArrayIter(images, classes, 16)
    module.fit(batches, optimizer="adam", initializer=mx.init.Xavier(), num_epoch=5)
    module.save_checkpoint(prefix, 0)
    np.save(f"{prefix}-input.npy", images)

    theirs = in_mxnet("predict", prefix)
    np.testing.assert_allclose(module.predict(batches).asnumpy(), theirs, atol=1e-5)
    assert (theirs.argmax(1) == classes).mean() > 0.95


ZOO = {  # with the side of the images
    "alexnet": 224,
    "densenet121": 224,
    "inceptionv3": 299,
    "mobilenet1.0": 224,
    "mobilenetv2_1.0": 224,
    "resnet18_v1": 224,
    "resnet18_v2": 224,
    "resnet50_v1": 224,
    "resnet50_v2": 224,
    "squeezenet1.0": 224,
    "squeezenet1.1": 224,
    "vgg11": 64,
    "vgg16_bn": 64,
}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ZOO)
def test_gluons_model_zoo_predicts_the_same_here(tmp_path, architecture):
    prefix = tmp_path / "net"
    theirs = in_mxnet("export", prefix, architecture, ZOO[architecture])
    images = np.load(f"{prefix}-input.npy")
    module = mx.mod.Module.load(prefix, 0)
    module.bind([("data", images.shape)], for_training=False)
    tolerance = 2e-5 * abs(theirs).max()
    assert abs(theirs[0] - theirs[1]).max() > 20 * tolerance
    np.testing.assert_allclose(module.predict(images).asnumpy(), theirs, rtol=0, atol=tolerance)
