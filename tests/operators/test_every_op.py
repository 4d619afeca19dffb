"""Every built-in op has sample calls, and each of them passes check_op."""

import subprocess
import sys

import pytest

import opreg
from opreg.testing import check_op
from tests.samples import all_samples

# By definition, what these pass back is not the derivative of their output.
OWN_GRADIENT = {
    "BlockGrad",
    "LinearRegressionOutput",
    "LogisticRegressionOutput",
    "MAERegressionOutput",
    "MakeLoss",
    "SoftmaxOutput",
    "make_loss",
}
# As in MXNet, a label of unknown shape is taken to hold classes, though it may hold probabilities.
GUESSED_LABEL = {"SoftmaxOutput", "_softmax_output_backward"}
SAMPLES = all_samples()


@pytest.mark.parametrize(("name", "inputs", "params"), SAMPLES, ids=[s[0] for s in SAMPLES])
def test_sample_passes_check_op(name, inputs, params):
    op = opreg.get_op(name)
    skip = ["gradient"] if op.name in OWN_GRADIENT else []
    if op.name in GUESSED_LABEL and inputs[1].shape == inputs[0].shape:
        skip.append("inference")
    check_op(op, inputs, skip=skip, **params)


def test_every_built_in_op_has_a_sample():
    # Other tests register ops in this process, so a new one lists the built-in ops.
    code = "import sym, opreg; print(*opreg.list_ops())"
    names = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    sampled = {opreg.get_op(name).name for name, _, _ in SAMPLES}
    assert len(names.stdout.split()) > 100
    sampled |= {f"_gradient_{name}" for name in sampled}  # The check of a gradient runs these.
    assert sorted(set(names.stdout.split()) - sampled) == []
