"""Everyday calls on one core, beside MXNet or torch.optim. A target here is only a floor."""

import statistics
from collections.abc import Iterable
from typing import Any

from benchmarks.workloads import DROP_IN, Entry, Workload

MEAN_TARGET, MOST = 2, 10
FLOOR = 0.95
LAYERS, FILTERS = [(512, 512), (512,)] * 8, [(128, 128, 3, 3)] * 8


def mean_of(ratios: Iterable[float]) -> float:
    """The geometric mean, in which no ratio counts for more than MOST."""
    return statistics.geometric_mean(min(ratio, MOST) for ratio in ratios)


def _race(
    description: str,
    libraries: dict[str, str],
    contender: str,
    arguments: tuple[Any, ...],
    floor: float = FLOOR,
    **more: Any,
) -> Workload:
    entries = {name: Entry(module, contender, arguments) for name, module in libraries.items()}
    return Workload(description, floor, entries, one_core=True, **more)


_MXNET, _TORCH = {"opreg": "opreg", "MXNet": "mxnet"}, {"opreg": DROP_IN, "PyTorch": "torch.optim"}


def _mx(description: str, *arguments: Any, **more: Any) -> Workload:
    return _race(description, _MXNET, "calls.call", arguments, **more)


def _torch(description: str, contender: str, *arguments: Any, **more: Any) -> Workload:
    return _race(description, _TORCH, f"torch.{contender}", arguments, **more)


_FUSED = {"fused": True}
_FIRST_STEP = (
    "import torch; w = torch.ones(99, requires_grad=True); w.sum().backward()",
    "library.AdamW([w], fused=True).step(); result = w.detach()[0]",
)

# The lower floors are for work that the peer leaves out: opreg syncs what it saves, copies what it
# loads and plans more at binding. For convolutions, MXNet has oneDNN.
CALLS = {
    "csr-dot-small": _mx("32 csr rows times a vector", "csr_product", 32, 1),
    "csr-dot": _mx("1,024 csr rows times a table of width 16", "csr_product", 1024, 16),
    "csr-dot-transposed": _mx("that table's gradient", "csr_product", 1024, 16, True),
    "embedding-small": _mx("160 lookups, and their row_sparse gradient", "embedding", 4),
    "embedding": _mx("40,960 of them", "embedding", 1024),
    "take": _mx("4,096 rows, and their dense gradient", "take"),
    "cast-to-rows": _mx("dense to row_sparse", "cast", "row_sparse"),
    "cast-to-csr": _mx("dense to csr", "cast", "csr"),
    "retain": _mx("keeping 4,096 rows of a row_sparse array", "retain"),
    "rows-add": _mx("the sum of two row_sparse arrays", "rows_add"),
    "rows-create": _mx("a row_sparse array from its parts", "rows_create"),
    "csr-slice": _mx("1,024 rows of a csr array", "csr_slice"),
    "signsgd-float64": _mx("300,000 weights", "update", "signsgd", 300, "float64"),
    "signum": _mx("10,000 weights", "update", "signum", 10),
    "adam-float16": _mx("300,000 weights", "update", "adam", 300, "float16"),
    **{
        f"adam-rows-{width}": _mx(
            f"4,096 rows of {width}", "update", "adam", width, "float32", True
        )
        for width in (1, 10, 300)
    },
    "adam-sparse-weight": _mx(
        "4,096 rows of a row_sparse weight", "update", "adam", 16, "float32", True, "row_sparse"
    ),
    "small-add": _mx("the sum of two 8 x 8 arrays", "small_sum"),
    "perceptron": _mx("five small ops under autograd, and backward", "perceptron"),
    "sum-columns": _mx("down 8,192 x 16", "op", "sum", [(8192, 16)], {"axis": 0}),
    "max-rows": _mx("along 8,192 x 16", "op", "max", [(8192, 16)], {"axis": 1}),
    "softmax": _mx("of 1,024 x 100", "op", "softmax", [(1024, 100)], {}),
    "batch-dot": _mx("512 products of 16 x 16", "op", "batch_dot", [(512, 16, 16)] * 2, {}),
    "topk": _mx("10 of 10,000, in 64 rows", "op", "topk", [(64, 10_000)], {"k": 10}),
    "convolution": _mx("3 x 3, on 8 images of 32 x 28 x 28", "convolution", floor=0.4),
    "simple-bind": _mx("binding a perceptron of four layers again", "bind", floor=0.3),
    "executor": _mx("its forward and backward pass", "passes"),
    "module-logistic": _mx("a step of sparse logistic regression", "module", 1024, 0),
    "module-fm-small": _mx("a step of a factorization machine on 32 items", "module", 32, 16),
    "module-fm": _mx("the same on 1,024", "module", 1024, 16),
    "libsvm-iter": _mx("8,192 lines of 40 features", "text", "libsvm"),
    "csv-iter": _mx("8,192 lines of 40 numbers", "text", "csv"),
    "array-iter": _mx("8,192 shuffled items, in batches of 128", "shuffled"),
    "kv-push": _mx("two row_sparse gradients, and Adam", "store", False),
    "kv-pull": _mx("`row_sparse_pull` of 4,096 rows", "store", True),
    "metric": _mx("the accuracy of 4,096 items", "accuracy"),
    "save-load-many": _mx("200 small arrays", "save_and_load", True, floor=0.4),
    "save-load-large": _mx("26 MB", "save_and_load", False, floor=0.7),
    "import": _race(
        "up to the first result",
        _MXNET,
        "calls.start_up",
        ("pass", "result = (library.nd.ones(3) + 1).asnumpy()[0]"),
        checked_steps=1,
    ),
    "torch-sgd": _torch("2M weights", "optimizer", "SGD", LAYERS, {"momentum": 0.9, **_FUSED}),
    "torch-rmsprop": _torch("the same", "optimizer", "RMSprop", LAYERS, {"foreach": False}),
    "torch-adagrad": _torch("the same", "optimizer", "Adagrad", LAYERS, _FUSED),
    "torch-muon": _torch(
        "four matrices of 256 x 512", "optimizer", "Muon", [(256, 512)] * 4, {}, tolerance=0.05
    ),
    "torch-bfloat16": _torch(
        "AdamW on 2M weights",
        *("stored_as", "AdamW", LAYERS, "bfloat16", {"lr": 0.1, **_FUSED}),
        tolerance=0.05,  # PyTorch rounds its states to 8 bits of precision.
    ),
    "torch-tiny": _torch("AdamW on four weights", "optimizer", "AdamW", [(4,)], _FUSED),
    "torch-channels-last": _torch(
        "AdamW on eight filters", "stored_as", "AdamW", FILTERS, "channels_last", _FUSED
    ),
    "torch-resume": _torch("AdamW's state through a file", "resume", LAYERS, floor=0.6),
    "torch-first-step": _race(
        "from the import to AdamW's first step",
        _TORCH,
        "calls.start_up",
        _FIRST_STEP,
        checked_steps=1,
    ),
}
