"""What the tests ask of real MXNet. It runs in MXNet's own Python, so it keeps to 3.8.

python in_mxnet.py predict PREFIX    runs PREFIX-input.npy through the checkpoint of epoch 0
python in_mxnet.py export PREFIX ARCHITECTURE SIDE    first writes those, from the model zoo
"""

import sys

import mxnet as mx
import numpy as np


def predict(prefix):
    data = mx.nd.array(np.load(prefix + "-input.npy"))
    symbol = mx.sym.load(prefix + "-symbol.json")
    labels = [name for name in symbol.list_arguments() if name.endswith("label")]
    module = mx.mod.Module.load(prefix, 0, label_names=labels)
    module.bind([("data", data.shape)], for_training=False)
    module.forward(mx.io.DataBatch([data]))
    np.save(prefix + "-output.npy", module.get_outputs()[0].asnumpy())


def export(prefix, architecture, side):
    """The weights are random, of a scale at which the input still shows in the output."""
    mx.random.seed(0)
    net = mx.gluon.model_zoo.vision.get_model(architecture, classes=20)
    net.initialize(mx.init.MSRAPrelu("in", slope=0))
    net.hybridize()
    data = mx.nd.random.uniform(-1, 1, (2, 3, int(side), int(side)))
    net(data)
    for name, parameter in net.collect_params().items():
        if not name.endswith("weight"):
            parameter.set_data(parameter.data() + mx.nd.random.uniform(-0.1, 0.1, parameter.shape))
    net.export(prefix)
    np.save(prefix + "-input.npy", data.asnumpy())
    predict(prefix)


if __name__ == "__main__":
    {"predict": predict, "export": export}[sys.argv[1]](*sys.argv[2:])
