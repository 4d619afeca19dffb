"""Times every update on the GPU, beside a device-to-device copy and PyTorch's fused steps."""

import argparse
import functools
import statistics
import sys
import time

import numpy as np

import nd
import opreg
from nd.runtime.invoke import function_of
from opreg.core.dtypes import FLOAT16, FLOAT32
from opreg.core.inference import SHAPE, TYPE, refine
from opreg.core.params import REQUIRED
from opreg.device.context import array_module
from opreg.kernel.expression import Level
from opreg.rules.update_rule import UpdateRule

WIDTH, ROUNDS = 1024, 5
TARGET = 0.9  # of the copy's bandwidth
FUSED = [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("Adam", {}), ("AdamW", {})]


def seconds_of(step, calls):
    """The median time of a call, queued back to back. The first one compiles, and is left out."""
    step()
    rounds = []
    for _ in range(ROUNDS):
        nd.waitall()  # For every stream, and so for PyTorch too.
        start = time.perf_counter()
        for _ in range(calls):
            step()
        nd.waitall()
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds)


def copy_step(shape):
    """A copy, which CuPy hands to cudaMemcpyAsync, and the bytes that it reads and writes."""
    source, target = (array_module(opreg.gpu()).ones(shape, FLOAT32) for _ in range(2))
    return functools.partial(target.__setitem__, ..., source), 2 * source.nbytes


def update_ops():
    ops = dict.fromkeys(map(opreg.get_op, opreg.list_ops()))
    return [op for op in ops if isinstance(op.rule, UpdateRule)]


def update_step(op, shape):
    """A dense update in place, and the bytes that its kernel reads and writes."""
    keywords = {p.name: 0.01 if p.name == "lr" else 1 for p in op.params if p.default is REQUIRED}
    params = op.parse(keywords)
    others, outputs = [None] * (len(op.inputs_for(params)) - 1), [None] * op.rule.outputs
    shapes, _ = refine(SHAPE, op, params, [shape, *others], outputs)
    weight = FLOAT16 if "mp_" in op.name else FLOAT32
    dtypes, _ = refine(TYPE, op, params, [weight, *others], outputs)
    dtypes = [FLOAT32 if dtype is None else dtype for dtype in dtypes]
    arrays = [nd.full(s or 1, 1, opreg.gpu(), d) for s, d in zip(shapes, dtypes, strict=True)]
    update = functools.partial(function_of(op), *arrays, **keywords)
    results = update()
    out = [arrays[0], *results[1:]] if isinstance(results, list) else arrays[0]

    kernel = op.rule.kernel(op.name, params, dtypes, None)
    touched = [node.value for node in kernel.nodes if node.name == "load"]
    operands = [kernel.operands[at] for at in touched + [at for at, _ in kernel.stores]]
    each = sum(operand.dtype.itemsize for operand in operands if operand.level is Level.ELEMENT)
    return functools.partial(update, out=out), each * int(np.prod(shape))


def optimizer_step(make, sizes, device):
    import torch

    params = [torch.randn(size, device=device) for size in sizes]
    for param in params:
        param.grad = torch.randn_like(param)
    return make(params, lr=0.01).step


def verdict(met):
    return "met" if met else "MISSED"


def against_copy(ops, elements, calls):
    shape = (elements // WIDTH, WIDTH)
    step, size = copy_step(shape)
    seconds = seconds_of(step, calls)
    bandwidth = size / seconds
    print(f"| Update of {shape[0] * WIDTH:,} elements | ms | GB/s | Of the copy | {TARGET:.0%} |")
    print("|---|--:|--:|--:|---|")
    print(f"| device-to-device copy | {seconds * 1e3:.3f} | {bandwidth / 1e9:.0f} | | |")
    for op in ops:
        step, size = update_step(op, shape)
        seconds = seconds_of(step, calls)
        share = size / seconds / bandwidth
        figures = f"{seconds * 1e3:.3f} | {size / seconds / 1e9:.0f} | {share:.0%}"
        print(f"| {op.name} | {figures} | {verdict(share >= TARGET)} |", flush=True)


def against_pytorch(elements, calls, device="cuda"):
    import torch

    from nd.optim import pytorch

    print("\n| Step | Tensors | opreg, ms | torch.optim fused, ms | No slower |")
    print("|---|---|--:|--:|---|")
    for name, options in FUSED:
        makers = (
            functools.partial(getattr(pytorch, name), **options),
            functools.partial(getattr(torch.optim, name), **options, fused=True),
        )
        for sizes in ([elements], [WIDTH] * 300):
            ours, theirs = (seconds_of(optimizer_step(m, sizes, device), calls) for m in makers)
            label = f"{', '.join([name, *options])} | {len(sizes)} of {sizes[0]:,}"
            figures = f"{ours * 1e3:.3f} | {theirs * 1e3:.3f}"
            print(f"| {label} | {figures} | {verdict(ours <= theirs)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=32 * 2**20)
    parser.add_argument("--calls", type=int, default=20, help="in each timed round")
    args = parser.parse_args()
    if args.elements < WIDTH or args.calls < 1:
        parser.error(f"--elements must be at least {WIDTH}, and --calls at least 1")
    try:
        nd.zeros(1, opreg.gpu())
    except opreg.OpregError as error:
        sys.exit(f"there is no GPU to time: {error}")
    cupy = array_module(opreg.gpu())
    device = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{device}, CuPy {cupy.__version__}\n")
    against_copy(update_ops(), args.elements, args.calls)
    try:
        import torch
    except ImportError:
        sys.exit("the second table needs PyTorch: install '.[torch]'")
    if not torch.cuda.is_available():
        sys.exit(f"the second table needs a PyTorch that can use this GPU, not {torch.__version__}")
    against_pytorch(args.elements, args.calls)


if __name__ == "__main__":
    main()
