"""What is raced, by whom, and how much faster than the fastest peer opreg aims to be."""

from typing import Any, NamedTuple

MILLION, LARGE = 1 << 20, 1 << 25
DROP_IN, FBGEMM = "nd.optim.pytorch", "fbgemm_gpu.split_table_batched_embeddings_ops_training"


class Entry(NamedTuple):
    """A function in contenders/, the module that it is given, and its other arguments."""

    library: str
    contender: str
    arguments: tuple[Any, ...] = ()


class Workload(NamedTuple):
    description: str
    target: float
    entries: dict[str, Entry]
    tolerance: float = 2e-3
    """How far, in relative norm, a peer's change to the weights may be from opreg's."""


def _both(contender: str, *arguments: Any) -> dict[str, Entry]:
    return {
        name: Entry(name.lower(), f"mxnet.{contender}", arguments) for name in ("opreg", "MXNet")
    }


def _torch(name: str, count: int, size: int, library: str = "torch.optim", **options: Any) -> Entry:
    return Entry(library, "torch.optimizer", (name, count, size, options))


def _optax(name: str, size: int, **options: Any) -> Entry:
    return Entry("optax", "optax.dense", (name, size, options))


def _optim(name: str, count: int, size: int, **options: Any) -> Entry:
    return Entry("opreg", "opreg.optimizer", (name, count, size, options))


def _adam(size: int) -> dict[str, Entry]:
    peers = {"Optax": _optax("adam", size), "PyTorch": _torch("Adam", 1, size, fused=True)}
    return _both("dense", "adam", size) | peers


def _rows(rule: str) -> dict[str, Entry]:
    return _both("rows", rule) | {
        "PyTorch": Entry("torch.optim", "torch.rows", (rule,)),
        "Caffe2": Entry("caffe2.python.core", "caffe2.rows", (rule,)),
    }


_FUSED_MANY = {"PyTorch": _torch("Adam", 300, 1024, fused=True)}

WORKLOADS = {
    "adam-256": Workload("`adam_update` on 256 floats: the cost of a call", 4, _adam(256)),
    "adam-1M": Workload("`adam_update` on 2^20 floats", 1.5, _adam(MILLION)),
    "adam-32M": Workload("`adam_update` on 2^25 floats", 1.1, _adam(LARGE)),
    "adam-bfloat16-32M": Workload(
        "`nd.optim.Adam` with bfloat16 states, against float32 ones",
        1.5,
        {
            "opreg": _optim("Adam", 1, LARGE, state_dtype="bfloat16"),
            "PyTorch": _torch("Adam", 1, LARGE, fused=True),
        },
        tolerance=2**-7,  # the spacing of bfloat16
    ),
    "signum-32M": Workload(
        "`signum_update` on 2^25 floats",
        1.25,
        _both("dense", "signum", LARGE) | {"Optax": _optax("signum", LARGE)},
    ),
    "signsgd-32M": Workload(
        "`signsgd_update` on 2^25 floats",
        1,
        _both("dense", "signsgd", LARGE) | {"Optax": _optax("sign_sgd", LARGE)},
    ),
    "rows-adam": Workload("Adam on 8,192 rows of a 1M x 64 table", 3, _rows("adam")),
    "rows-adagrad": Workload("Adagrad on the same rows", 1.2, _rows("adagrad")),
    "train-embeddings": Workload(
        "forward, backward and Adam on two such tables, 8,192 pairs",
        3,
        _both("training") | {"PyTorch": Entry("torch.optim", "torch.training")},
    ),
    "train-one-graph": Workload(
        "that model with row-wise Adagrad, as one graph",
        2,
        {
            "opreg": Entry("opreg", "opreg.one_graph"),
            "FBGEMM": Entry(FBGEMM, "torch.fused_training"),
        },
    ),
    "optim-adam-300x1k": Workload(
        "`nd.optim.Adam` on 300 arrays of 1,024",
        6,
        {"opreg": _optim("Adam", 300, 1024)} | _FUSED_MANY,
    ),
    "optim-rmsprop-32M": Workload(
        "`nd.optim.RMSprop` on 2^25 floats",
        1.1,
        {
            "opreg": _optim("RMSprop", 1, LARGE),
            "PyTorch": _torch("RMSprop", 1, LARGE, foreach=True),
            "Optax": _optax("rmsprop", LARGE, decay=0.99, eps_in_sqrt=False),
        },
    ),
    "bridge-adam-300x1k": Workload(
        "the drop-in's Adam on 300 tensors of 1,024",
        3,
        {"opreg": _torch("Adam", 300, 1024, DROP_IN)} | _FUSED_MANY,
    ),
    "bridge-rows-adam": Workload(
        "the drop-in's SparseAdam on 8,192 rows",
        6,
        {"opreg": Entry(DROP_IN, "torch.rows", ("adam",)), "PyTorch": _rows("adam")["PyTorch"]},
    ),
}
