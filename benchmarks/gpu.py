"""Times dense and sparse updates on the GPU, beside a device-to-device copy and PyTorch."""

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
from opreg.kernel.expression import Axes, Level
from opreg.rules.update_rule import UpdateRule

WIDTH, ROUNDS = 1024, 5
TARGET = 0.9  # of the copy's bandwidth
FUSED = [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("Adam", {}), ("AdamW", {})]
BY_ROWS = {"SGD": 3, "Adagrad": 5, "SparseAdam": 7}  # how often a listed row is read or written
ROW, BAG = 64, 16  # the values in a table's row, and the ids in a bag
TABLE_TARGET = 3  # times as fast as PyTorch
TABLES = 26
# On listed rows, by catch-up and by replay. The last two have dense gradients in PyTorch.
ON_TABLES = [
    ("SparseAdam", {}),
    ("AdamW", {"fused": True}),
    ("Adam", {"weight_decay": 0.01, "fused": True}),
]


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
    """A dense update in place, and the bytes that its kernels read and write."""
    keywords = {p.name: 0.01 if p.name == "lr" else 1 for p in op.params if p.default is REQUIRED}
    params = op.parse(keywords)
    others, outputs = [None] * (len(op.inputs_for(params)) - 1), [None] * len(op.rule.outputs)
    shapes, _ = refine(SHAPE, op, params, [shape, *others], outputs)
    weight = FLOAT16 if "mp_" in op.name else FLOAT32
    dtypes, _ = refine(TYPE, op, params, [weight, *others], outputs)
    dtypes = [FLOAT32 if dtype is None else dtype for dtype in dtypes]
    arrays = [nd.full(s or 1, 1, opreg.gpu(), d) for s, d in zip(shapes, dtypes, strict=True)]
    update = functools.partial(function_of(op), *arrays, **keywords)
    results = update()
    first, *others = results if isinstance(results, list) else [results]
    in_place = (first.shape, first.dtype) == (arrays[0].shape, arrays[0].dtype)
    out = [arrays[0] if in_place else first, *others]

    stages, operands = op.rule.stages(op.name, params, dtypes, None), []
    for kernel in (stage.kernel for stage in stages if stage.over is Axes.ELEMENT):
        touched = [node.value for node in kernel.nodes if node.name == "load"]
        operands += [kernel.operands[at] for at in touched + [at for at, _ in kernel.stores]]
    each = sum(operand.dtype.itemsize for operand in operands if operand.level is Level.ELEMENT)
    return functools.partial(update, out=out if others else out[0]), each * int(np.prod(shape))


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
    failures = []
    for op in ops:
        try:
            step, size = update_step(op, shape)
            seconds = seconds_of(step, calls)
        except Exception as error:  # The other ops are still worth timing.
            failures.append(error)
            print(f"| {op.name} | | | | FAILED |", flush=True)
            continue
        share = size / seconds / bandwidth
        figures = f"{seconds * 1e3:.3f} | {size / seconds / 1e9:.0f} | {share:.0%}"
        print(f"| {op.name} | {figures} | {verdict(share >= TARGET)} |", flush=True)
    if failures:
        raise ExceptionGroup("some updates could not be timed", failures)


def by_rows(elements, calls):
    """Steps from row_sparse gradients, which list a sixteenth of a table's rows."""
    step, size = copy_step((elements,))
    bandwidth, rng = size / seconds_of(step, calls), np.random.default_rng(0)
    print("| Step on a sixteenth of the rows | Table | ms | GB/s | Of the copy |")
    print("|---|---|--:|--:|--:|")
    for width in (ROW, WIDTH):
        shape = (elements // width, width)
        ids = np.sort(rng.choice(shape[0], -(-shape[0] // 16), replace=False))
        for name, passes in BY_ROWS.items():
            weight, values = nd.ones(shape, opreg.gpu()), nd.ones((len(ids), width), opreg.gpu())
            weight.grad = nd.sparse.row_sparse_array((values, ids), shape, opreg.gpu())
            seconds = seconds_of(getattr(nd.optim, name)([weight], lr=0.01).step, calls)
            rate = passes * 4 * values.size / seconds
            figures = f"{seconds * 1e3:.3f} | {rate / 1e9:.0f} | {rate / bandwidth:.0%}"
            print(f"| {name} | {shape[0]:,} x {width} | {figures} |", flush=True)


def fastest_of_pytorch(name, options, device):
    """Some versions have no fused Adagrad for CUDA."""
    import torch

    make = functools.partial(getattr(torch.optim, name), **options)
    try:
        optimizer_step(functools.partial(make, fused=True), [1], device)()
    except RuntimeError:
        return functools.partial(make, foreach=True), " (foreach)"
    return functools.partial(make, fused=True), ""


def against_pytorch(elements, calls, device="cuda"):
    print("| Step | Tensors | opreg, ms | torch.optim fused, ms | No slower |")
    print("|---|---|--:|--:|---|")
    for name, options in FUSED:
        fastest, remark = fastest_of_pytorch(name, options, device)
        makers = functools.partial(getattr(opreg.torch_optim, name), **options), fastest
        for sizes in ([elements], [WIDTH] * 300):
            ours, theirs = (seconds_of(optimizer_step(m, sizes, device), calls) for m in makers)
            label = f"{', '.join([name, *options])} | {len(sizes)} of {sizes[0]:,}"
            figures = f"{ours * 1e3:.3f} | {theirs * 1e3:.3f}{remark}"
            print(f"| {label} | {figures} | {verdict(ours <= theirs)} |", flush=True)


def table_step(layers, optimizers, rows, ids):
    """A lookup, its backward pass and the update."""
    table = layers.EmbeddingBag(rows, ROW, mode="sum", sparse=True, device=ids.device)
    optimizer = optimizers.SparseAdam(list(table.parameters()), lr=0.01)
    head = table(ids).detach()

    def step():
        optimizer.zero_grad()
        table(ids).backward(head)
        optimizer.step()

    return step


def tables(elements, calls, device="cuda"):
    import torch

    rows = elements // ROW
    spread = torch.randint(rows, (max(1, rows // 4 // BAG), BAG), device=device)
    batches = {"uniform": spread, "half of them one id": spread * (spread % 2)}
    sides = {"opreg.torch_nn": opreg.torch_nn, "torch.nn, with the drop-in": torch.nn}
    sizes = f"Table of {rows:,} x {ROW} | {spread.numel():,} ids"
    print(f"| {sizes} | opreg, ms | PyTorch, ms | {TABLE_TARGET}x |")
    print("|---|---|--:|--:|---|")
    for kind, ids in batches.items():
        theirs = seconds_of(table_step(torch.nn, torch.optim, rows, ids), calls)
        for name, layers in sides.items():
            ours = seconds_of(table_step(layers, opreg.torch_optim, rows, ids), calls)
            figures = (
                f"{ours * 1e3:.3f} | {theirs * 1e3:.3f} | {verdict(TABLE_TARGET * ours <= theirs)}"
            )
            print(f"| {name} | {kind} | {figures} |", flush=True)


def many_tables_step(ours, name, options, rows, batches):
    """A lookup in each table, one backward pass and the update."""
    import torch

    device, sparse = next(iter(batches.values())).device, name == "SparseAdam"
    layers = {
        feature: torch.nn.EmbeddingBag(rows, ROW, mode="sum", sparse=sparse, device=device)
        for feature in batches
    }
    weights = [layer.weight for layer in layers.values()]
    if ours:
        look_up = functools.partial(opreg.torch_nn.EmbeddingDict(layers), batches, concat=True)
        optimizer = getattr(opreg.torch_optim, name)(weights, lr=0.01, **options)
    else:

        def look_up():
            return torch.cat([layers[feature](ids) for feature, ids in batches.items()], 1)

        optimizer = getattr(torch.optim, name)(weights, lr=0.01, **options)
    head = look_up().detach()

    def step():
        optimizer.zero_grad()
        look_up().backward(head)
        optimizer.step()

    return step


def many_tables(elements, calls, device="cuda"):
    import torch

    rows = max(1, elements // 4 // ROW)
    print(f"| {TABLES} tables of {rows:,} x {ROW} | Ids in each | EmbeddingDict, ms ", end="")
    print(f"| PyTorch's layers, ms | {TABLE_TARGET}x |")
    print("|---|---|--:|--:|---|")
    for name, options in ON_TABLES:
        for bag in (1, BAG):
            shape = (max(1, rows // 64), bag)
            batches = {f"t{at}": torch.randint(rows, shape, device=device) for at in range(TABLES)}
            ours, theirs = (
                seconds_of(many_tables_step(side, name, options, rows, batches), calls)
                for side in (True, False)
            )
            label = f"{', '.join([name, *options])} | {shape[0]:,} bags of {bag}"
            figures = f"{ours * 1e3:.3f} | {theirs * 1e3:.3f}"
            print(f"| {label} | {figures} | {verdict(TABLE_TARGET * ours <= theirs)} |", flush=True)


# Each takes the number of elements, the calls in a round and PyTorch's device.
SECTIONS = {
    "rows": lambda elements, calls, _: by_rows(elements, calls),
    "drop-in": against_pytorch,
    "tables": tables,
    "many-tables": many_tables,
    "dense": lambda elements, calls, _: against_copy(update_ops(), elements, calls),
}


def device_name():
    return array_module(opreg.gpu()).cuda.runtime.getDeviceProperties(0)["name"].decode()


def main(stand_in=False):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--elements", type=int, default=32 * 2**20)
    parser.add_argument("--calls", type=int, default=20, help="in each timed round")
    args = parser.parse_args()
    if args.elements < WIDTH or args.calls < 1:
        parser.error(f"--elements must be at least {WIDTH}, and --calls at least 1")
    for name in set(args.sections) - set(SECTIONS):
        parser.error(f"there is no section {name!r}")
    try:
        nd.zeros(1, opreg.gpu())
    except opreg.OpregError as error:
        sys.exit(f"there is no GPU to time: {error}")
    for name in args.sections or SECTIONS:
        print(
            f"## {name}, on {'NO GPU: these times mean nothing' if stand_in else device_name()}\n"
        )
        SECTIONS[name](args.elements, args.calls, "cpu" if stand_in else "cuda")
        print()


if __name__ == "__main__":
    main()
