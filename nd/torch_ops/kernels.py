"""Runs an op on PyTorch's tensors, or infers what it would give for fake ones."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from nd.torch_bridge.memory import shared
from nd.torch_bridge.running import as_pytorch_runs, gpus_of
from nd.torch_ops.signature import dtype_of, torch_dtype
from opreg.core.binding import Bound
from opreg.core.dtypes import FLOAT32
from opreg.core.errors import OpregTypeError, OpregValueError, placed
from opreg.core.inference import SHAPE, TYPE, refine
from opreg.core.record import Op
from opreg.device.context import CPU
from opreg.device.randomness import seeded
from opreg.device.threads import get_num_threads, num_threads
from opreg.runtime.dispatch import plan_for


def computed(op: Op, call: Bound) -> list[torch.Tensor]:
    """Every output, hidden ones too, as new dense tensors."""
    device = _device_of(op, call)
    with placed(op.name):
        inputs = [shared(tensor, dtype_of(tensor.dtype)) for tensor in call.inputs]
    plan = plan_for(op, call.params, [storage.spec for storage in inputs], CPU)
    results = [
        torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device=device)
        for spec in plan.outputs
    ]
    with contextlib.ExitStack() as stack:
        if gpus := gpus_of(results):
            stack.enter_context(as_pytorch_runs(*gpus))
        stack.enter_context(num_threads(min(get_num_threads(), torch.get_num_threads())))
        if op.random:  # Checkpointing counts on PyTorch's generator to draw the same again.
            stack.enter_context(seeded(int(torch.randint(2**62, (), device="cpu"))))
        plan.run(call.params, inputs, [shared(each, dtype_of(each.dtype)) for each in results])
    return results


def inferred(op: Op, call: Bound) -> list[torch.Tensor]:
    """Tensors like those of computed(), without values."""
    device, unknown = _device_of(op, call), [None] * len(op.outputs_for(call.params))
    given: Sequence[Any] = [tuple(tensor.shape) for tensor in call.inputs]
    try:
        _, shapes = refine(SHAPE, op, call.params, given, unknown)
    except TypeError:  # The rule needs plain sizes, so the graph is specialised to them.
        given = [tuple(map(int, shape)) for shape in given]
        _, shapes = refine(SHAPE, op, call.params, given, unknown)
    if any(shape is None or any(size is None for size in shape) for shape in shapes):
        raise OpregValueError(f"{op.name}: the shape of the output cannot be inferred")
    _, dtypes = refine(TYPE, op, call.params, [dtype_of(t.dtype) for t in call.inputs], unknown)
    return [
        torch.empty(shape, dtype=torch_dtype(FLOAT32 if dtype is None else dtype), device=device)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]


def _device_of(op: Op, call: Bound) -> torch.device:
    devices = []
    for item, tensor in zip(call.declared, call.inputs, strict=True):
        if tensor is None:
            raise OpregTypeError(f"{op.name}: {item.name} must be given")
        if tensor.layout is not torch.strided:
            raise OpregTypeError(f"{op.name}: {item.name} must be dense, not {tensor.layout}")
        devices += [] if item.on_cpu else [tensor.device]
    return devices[0] if devices else torch.device("cpu")
