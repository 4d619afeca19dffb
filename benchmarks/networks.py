"""Times ResNet-18 and MobileNet inference beside MXNet's, from the same checkpoints.

    python benchmarks/networks.py --mxnet-python PATH

The libraries take turns, each in a process of its own with the same number of threads, and the
time is the median over all turns. MXNet needs an old Python, so this file keeps to Python 3.8.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

WARM_UP = 5
TOLERANCE = 1e-3  # of the largest output
THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def unit(sym, data, name, width, size, stride=1, groups=1, relu=True):
    """A convolution, BatchNorm and relu."""
    window = {"kernel": (size, size), "stride": (stride, stride), "pad": (size // 2, size // 2)}
    data = sym.Convolution(
        data, num_filter=width, num_group=groups, no_bias=True, name=name, **window
    )
    data = sym.BatchNorm(data, fix_gamma=False, eps=1e-5, name=f"{name}_norm")
    return sym.Activation(data, act_type="relu", name=f"{name}_relu") if relu else data


def classifier(sym, data):
    data = sym.Pooling(data, global_pool=True, pool_type="avg", kernel=(1, 1), name="mean")
    return sym.FullyConnected(sym.Flatten(data), num_hidden=1000, name="scores")


def resnet18(sym):
    data = unit(sym, sym.Variable("data"), "stem", 64, 7, stride=2)
    data = sym.Pooling(data, kernel=(3, 3), stride=(2, 2), pad=(1, 1), pool_type="max", name="pool")
    for at, width in enumerate([64, 64, 128, 128, 256, 256, 512, 512]):
        stride = 2 if at in (2, 4, 6) else 1
        branch = unit(sym, data, f"first{at}", width, 3, stride)
        branch = unit(sym, branch, f"second{at}", width, 3, relu=False)
        if stride == 2:
            data = unit(sym, data, f"shortcut{at}", width, 1, stride, relu=False)
        data = sym.Activation(data + branch, act_type="relu", name=f"block{at}")
    return classifier(sym, data)


def mobilenet(sym):
    channels = 32
    data = unit(sym, sym.Variable("data"), "stem", channels, 3, stride=2)
    for at, width in enumerate([64, 128, 128, 256, 256, *[512] * 6, 1024, 1024]):
        stride = 2 if at in (1, 3, 5, 11) else 1
        data = unit(sym, data, f"depthwise{at}", channels, 3, stride, groups=channels)
        data, channels = unit(sym, data, f"pointwise{at}", width, 1), width
    return classifier(sym, data)


NETWORKS = {"ResNet-18": resnet18, "MobileNet": mobilenet}


def save(network, prefix):
    """A checkpoint with random values, of a scale that lasts through the layers."""
    import opreg as mx

    symbol, random = network(mx.sym), np.random.default_rng(0)
    executor = symbol.simple_bind(grad_req="null", data=(1, 3, 224, 224))

    def drawn(name, shape):
        if name.endswith("weight"):
            return random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        return random.uniform(-0.2, 0.2, shape) + name.endswith(("gamma", "var"))

    args, aux = (
        {name: mx.nd.array(drawn(name, a.shape)) for name, a in arrays.items() if name != "data"}
        for arrays in (executor.arg_dict, executor.aux_dict)
    )
    mx.model.save_checkpoint(prefix, 0, symbol, args, aux)


def take_turn(library, prefix, batch, repeats):
    """Prints the seconds that each pass took, and the output. Both libraries run this code."""
    mx = importlib.import_module(library)
    if library == "opreg":
        mx.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    images = np.random.RandomState(1).uniform(-1, 1, (batch, 3, 224, 224))
    module = mx.mod.Module.load(prefix, 0, label_names=None)
    module.bind([("data", images.shape)], for_training=False)
    data, seconds = mx.io.DataBatch([mx.nd.array(images)]), []
    for _ in range(WARM_UP + repeats):
        start = time.perf_counter()
        module.forward(data, is_train=False)
        output = module.get_outputs()[0].asnumpy()
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"seconds": seconds[WARM_UP:], "output": output.tolist()}))


def measure(pythons, prefix, options):
    """Each library's median time, and its output."""
    seconds, outputs = {library: [] for library in pythons}, {}
    environment = {**os.environ, **dict.fromkeys(THREAD_SETTINGS, str(options.threads))}
    for _ in range(options.turns):
        for library, python in pythons.items():
            sizes = ["--batch", str(options.batch), "--repeats", str(options.repeats)]
            command = [python, __file__, *sizes, "--turn", library, prefix]
            done = subprocess.run(command, capture_output=True, text=True, env=environment)
            if done.returncode:
                sys.exit(f"{library} failed:\n{done.stderr}")
            result = json.loads(done.stdout.splitlines()[-1])
            seconds[library] += result["seconds"]
            outputs[library] = np.array(result["output"])
    return {library: statistics.median(each) for library, each in seconds.items()}, outputs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--mxnet-python",
        default=os.environ.get("OPREG_MXNET_PYTHON"),
        help="a Python that has MXNet; without it, opreg alone",
    )
    parser.add_argument("--batch", type=int, default=1, help="images in a batch")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for each library")
    parser.add_argument("--turns", type=int, default=3, help="processes for each library")
    parser.add_argument("--repeats", type=int, default=30, help="passes in each process")
    parser.add_argument("--turn", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.turn:
        take_turn(*options.turn, options.batch, options.repeats)
        return
    pythons = {"opreg": sys.executable}
    if options.mxnet_python:
        pythons["mxnet"] = options.mxnet_python
    for name, network in NETWORKS.items():
        with tempfile.TemporaryDirectory() as folder:
            prefix = os.path.join(folder, "net")
            save(network, prefix)
            times, outputs = measure(pythons, prefix, options)
        line = f"{name}, {options.batch} x 3 x 224 x 224, threads={options.threads}: "
        line += f"opreg {1e3 * times['opreg']:.1f} ms"
        if options.mxnet_python:
            error = abs(outputs["opreg"] - outputs["mxnet"]).max() / abs(outputs["mxnet"]).max()
            if not error < TOLERANCE:
                sys.exit(f"{name}: the outputs differ by {error:.1e} of the largest")
            line += f", MXNet {1e3 * times['mxnet']:.1f} ms"
            line += f", ratio {times['opreg'] / times['mxnet']:.2f}, outputs within {error:.0e}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
