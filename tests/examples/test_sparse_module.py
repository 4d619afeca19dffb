"""The example reaches the losses that it reaches on MXNet."""

import runpy

import numpy as np

import opreg as mx
from tests.paths import ROOT

# What `python examples/sparse_module.py --library mxnet --epochs 2` prints with MXNet 1.9.1.
IN_MXNET = [0.60603, 0.32551]


def test_the_losses_are_mxnets(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "sparse_module.py"))
    example["write_clicks"](tmp_path / "clicks", 8000)
    losses = example["train"](mx, tmp_path / "clicks", epochs=2)
    np.testing.assert_allclose(losses, IN_MXNET, rtol=1e-4)
