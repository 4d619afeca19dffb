"""Every registered op gives on the GPU what it gives on the CPU, and so does its gradient."""

import itertools
import warnings

import numpy as np
import pytest

import nd
import opreg
from nd.ndarray import storage_of
from nd.runtime.invoke import function_of
from opreg.core.binding import bind
from opreg.core.dtypes import FLOAT16, FLOAT32, FLOAT64, is_float
from opreg.device.context import CPU, moved
from opreg.kernel.backends import cpu_backend
from opreg.kernel.cuda import source_of
from opreg.rules.update_rule import UpdateRule
from tests.gpu.cases import plain_cases
from tests.gpu.dtypes import BFLOAT16
from tests.samples import all_samples

SLACK = {FLOAT64: 1e-10, FLOAT32: 1e-4, FLOAT16: 1e-2, BFLOAT16: 6e-2}
SAMPLES = {}
for _name, _inputs, _keywords in all_samples():
    SAMPLES.setdefault(opreg.get_op(_name), []).append((_inputs, _keywords))
OPS = list(dict.fromkeys(map(opreg.get_op, opreg.list_ops())))


def each(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.name)


@pytest.fixture(scope="module", autouse=True)
def _compiled(compile_ahead):
    compile_ahead(source_of(case.kernel) for case in plain_cases(drivers=2))


@pytest.fixture(autouse=True)
def _reference():
    with cpu_backend("numpy"):
        yield


def bound(op, inputs, keywords):
    return bind(op, inputs, keywords, lambda x: isinstance(x, np.ndarray))


def outcome(op, inputs, keywords, ctx, stypes=(), backward=False):
    """The call's results, then its inputs afterwards, then their gradients."""
    _, given, declared, inputs = bound(op, inputs, keywords)
    arrays = [
        nd.array(values, CPU if item.on_cpu else ctx, values.dtype).tostype(stype or "default")
        for item, values, stype in itertools.zip_longest(declared, inputs, stypes)
    ]
    varied = [
        array
        for item, array, values in zip(declared, arrays, inputs, strict=True)
        if backward and is_float(values.dtype) and not item.mutated
    ]
    for array in varied:
        array.attach_grad()
    named = {item.name: a for item, a in zip(declared, arrays, strict=True) if item.name in given}
    with ctx, nd.autograd.record() if varied else nd.autograd.pause():
        results = function_of(op)(*arrays[: len(arrays) - len(named)], **given | named)
    results = results if isinstance(results, list) else [results]
    assert {result.context for result in results} == {ctx}
    if varied and is_float(dtype := np.dtype(results[0].dtype)):
        weights = np.random.default_rng(0).uniform(0.5, 1.5, results[0].shape)
        results[0].backward(nd.array(weights, ctx, dtype))
    return [*results, *arrays, *(array.grad for array in varied)]


def assert_alike(op, found, expected):
    coarsest = max(SLACK.get(np.dtype(array.dtype), 0) for array in expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype, ours.stype) == (theirs.shape, theirs.dtype, theirs.stype)
        ours, theirs = (moved(storage_of(a).to_dense(), CPU).astype(float) for a in (ours, theirs))
        if op.random:  # Each device has a stream of its own.
            assert np.isfinite(ours).all()
        else:
            np.testing.assert_allclose(ours, theirs, rtol=coarsest, atol=coarsest)


def compare(op, inputs, keywords, gpu, **options):
    found = outcome(op, inputs, keywords, gpu, **options)
    assert_alike(op, found, outcome(op, inputs, keywords, CPU, **options))


def compare_if_valid(op, inputs, keywords, gpu, **options):
    """For variations on a sample. What the CPU refuses, the GPU must refuse too."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", opreg.StorageFallbackWarning)
        try:
            expected = outcome(op, inputs, keywords, CPU, **options)
        except opreg.OpregError as error:
            with pytest.raises(type(error)):
                outcome(op, inputs, keywords, gpu, **options)
        else:
            assert_alike(op, outcome(op, inputs, keywords, gpu, **options), expected)


def test_every_op_has_a_gpu_function_for_each_of_its_cpu_functions():
    lacking = [
        op.name
        for op in OPS
        if {kind for device, kind in op.compute if device == "gpu"} != {k for _, k in op.compute}
    ]
    assert OPS
    assert not lacking


@each(SAMPLES)
def test_samples_and_their_gradients(op, gpu):
    for inputs, keywords in SAMPLES[op]:
        compare(op, inputs, keywords, gpu)
        if op.gradient:
            compare_if_valid(op, inputs, keywords, gpu, backward=True)


def retyped(op, inputs, dtype):
    scale = 1000 if op.name == "topk" else 3  # Its ties may go either way, so there must be none.
    with np.errstate(all="ignore"):
        return [
            (a * scale if dtype == "int32" else a).astype(dtype) if a.dtype == FLOAT32 else a
            for a in inputs
        ]


@each(SAMPLES)
def test_the_types_that_cupy_supports_least(op, gpu):
    """test_kernels.py runs the traced ops in the other float types."""
    for inputs, keywords in SAMPLES[op]:
        for dtype in ["int32"] if op.rule else ["int32", BFLOAT16]:
            compare_if_valid(op, retyped(op, inputs, dtype), keywords, gpu)


@pytest.mark.slow
@each([op for op in SAMPLES if not op.rule])
def test_the_remaining_types_and_16_bit_gradients(op, gpu):
    for inputs, keywords in SAMPLES[op]:
        for dtype in (FLOAT16, BFLOAT16, FLOAT64):
            compare_if_valid(
                op, retyped(op, inputs, dtype), keywords, gpu, backward=bool(op.gradient)
            )


@each([op for op in SAMPLES if op.inputs])
def test_empty_inputs(op, gpu):
    inputs, keywords = SAMPLES[op][0]
    length = inputs[0].shape[:1]
    emptied = [a[:0] if a.ndim and a.shape[:1] == length else a for a in inputs]
    compare_if_valid(op, emptied, keywords, gpu)


@each([op for op in SAMPLES if ("cpu", "sparse") in op.compute])
def test_sparse_inputs(op, gpu):
    """Every mix of storage types, for the first two inputs, that has a sparse function."""
    for inputs, keywords in SAMPLES[op][: 1 if op.rule else None]:
        params, _, _, arrays = bound(op, inputs, keywords)
        choices = [
            ("default", "row_sparse", "csr")[: 1 + (a.ndim > 0) + (a.ndim == 2)] for a in arrays
        ]
        for first in itertools.product(*choices[:2]):
            stypes = [*first, *["default"] * (len(arrays) - 2)]
            if set(stypes) != {"default"} and has_sparse_function(op, params, stypes):
                holed = [with_holes(a, stype) for a, stype in zip(inputs, stypes, strict=False)]
                compare_if_valid(op, holed, keywords, gpu, stypes=stypes)


def has_sparse_function(op, params, stypes):
    try:
        return bool(op.infer_storage(params, stypes))
    except opreg.OpregError:
        return False


def with_holes(values, stype):
    values = values.copy()
    if stype != "default":
        values[1::3] = 0
    if stype == "csr":
        values[:, ::2] = 0
    return values


@each([op for op in SAMPLES if isinstance(op.rule, UpdateRule)])
def test_no_update_waits_for_the_device(op, gpu, record):
    inputs, keywords = SAMPLES[op][0]
    arrays = [nd.array(values, gpu, values.dtype) for values in inputs]
    rates = [{}, {"lr": nd.array([0.1], gpu)}] if op.name == "adam_update" else [{}]
    gradients = [arrays[1:2]]
    if op.infer_storage(
        op.parse(keywords), ["default", "row_sparse", *["default"] * len(inputs[2:])]
    ):
        gradients.append([arrays[1].tostype("row_sparse")])
    for gradient, rate in itertools.product(gradients, rates):
        record.waits.clear()
        record.launches.clear()
        function_of(op)(arrays[0], *gradient, *arrays[2:], **keywords | rate)
        assert not record.waits
        assert {launch.device for launch in record.launches} == {gpu.device_id}
