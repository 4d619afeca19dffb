"""What is raced, by whom, and how much faster than the fastest peer opreg aims to be."""

from collections.abc import Sequence
from typing import Any, NamedTuple

MILLION, LARGE = 1 << 20, 1 << 25
DROP_IN, FBGEMM = "nd.optim.pytorch", "fbgemm_gpu.split_table_batched_embeddings_ops_training"

FLAT, MANY = [(LARGE,)], [(1024,)] * 300
BLOCK = [(3072, 1024), (1024, 1024), (4096, 1024), (4096, 1024), (1024, 4096)]
_LINEARS = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
_LAYER = [*_LINEARS, *(shape[1:] for shape in _LINEARS), *[(768,)] * 4]
GPT2 = [(50257, 768), (1024, 768), *_LAYER * 12, (768,), (768,)]
# The rows of each table, their width, and the ids that a step looks up in each.
MOVIELENS, TWO_LARGE = ([943, 1682], 64, 1024), ([500_000] * 2, 32, 4096)
# The numbers of distinct values of the 26 features in Criteo's Kaggle data, cut at a million.
_CRITEO_ROWS = [1460, 583, 10**6, 10**6, 305, 24, 12517, 633, 3, 93145, 5683, 10**6, 3194, 27]
_CRITEO_ROWS += [14992, 10**6, 10, 5652, 2173, 4, 10**6, 18, 15, 286181, 105, 142572]
CRITEO = (_CRITEO_ROWS, 16, 512)
Shapes = Sequence[tuple[int, ...]]


class Entry(NamedTuple):
    """A function in contenders/, the module that it is given, and its other arguments."""

    library: str
    contender: str
    arguments: tuple[Any, ...] = ()


class Workload(NamedTuple):
    description: str
    target: float
    entries: dict[str, Entry]
    tolerance: float | None = 2e-3
    """How far, in relative norm, a peer's change to the weights may be from opreg's.

    It is None where the two run different rules.
    """
    checked_steps: int = 3
    one_core: bool = False
    """Whether each contender gets one thread, and is timed by the CPU time that it uses."""


def _both(contender: str, *arguments: Any) -> dict[str, Entry]:
    return {
        name: Entry(name.lower(), f"mxnet.{contender}", arguments) for name in ("opreg", "MXNet")
    }


def _torch(
    name: str, shapes: Shapes, library: str = "torch.optim", how: str = "optimizer", **options: Any
) -> Entry:
    return Entry(library, f"torch.{how}", (name, shapes, options))


def _optax(name: str, shapes: Shapes, **options: Any) -> Entry:
    return Entry("optax", "optax.dense", (name, shapes, options))


def _optim(name: str, shapes: Shapes, **options: Any) -> Entry:
    return Entry("opreg", "opreg.optimizer", (name, shapes, options))


def _deepspeed(shapes: Shapes, how: str = "optimizer", **options: Any) -> Entry:
    return _torch("DeepSpeedCPUAdam", shapes, "deepspeed.ops.adam", how, **options)


def _model(contender: str, *arguments: Any) -> dict[str, Entry]:
    return {
        "opreg": Entry(DROP_IN, f"layers.{contender}", ("opreg.torch_nn", *arguments)),
        "PyTorch": Entry("torch.optim", f"layers.{contender}", ("torch.nn", *arguments)),
    }


def _criteo(name: str) -> dict[str, Entry]:
    return {
        "opreg": _model("features", CRITEO, name, {}, True)["opreg"],
        "FBGEMM": Entry(FBGEMM, "layers.fused_features", (CRITEO,)),
    }


def _adam(size: int) -> dict[str, Entry]:
    peers = {"Optax": _optax("adam", [(size,)]), "PyTorch": _torch("Adam", [(size,)], fused=True)}
    return _both("dense", "adam", size) | peers


def _rows(rule: str) -> dict[str, Entry]:
    return _both("rows", rule) | {
        "PyTorch": Entry("torch.optim", "torch.rows", (rule,)),
        "Caffe2": Entry("caffe2.python.core", "caffe2.rows", (rule,)),
    }


_FUSED_MANY = {"PyTorch": _torch("Adam", MANY, fused=True)}

WORKLOADS = {
    "adam-256": Workload("`adam_update` on 256 floats: the cost of a call", 5, _adam(256)),
    "adam-1M": Workload("`adam_update` on 2^20 floats", 1.5, _adam(MILLION)),
    "adam-32M": Workload(
        "`adam_update` on 2^25 floats", 1.1, _adam(LARGE) | {"DeepSpeed": _deepspeed(FLAT)}
    ),
    "adam-bfloat16-32M": Workload(
        "`nd.optim.Adam` with bfloat16 states, against float32 ones",
        1.5,
        {
            "opreg": _optim("Adam", FLAT, state_dtype="bfloat16"),
            "PyTorch": _torch("Adam", FLAT, fused=True),
        },
        tolerance=2**-7,  # the spacing of bfloat16
    ),
    "signum-32M": Workload(
        "`signum_update` on 2^25 floats",
        1.3,
        _both("dense", "signum", LARGE) | {"Optax": _optax("signum", FLAT)},
    ),
    "signsgd-32M": Workload(
        "`signsgd_update` on 2^25 floats",
        1.1,
        _both("dense", "signsgd", LARGE) | {"Optax": _optax("sign_sgd", FLAT)},
    ),
    "rows-adam": Workload("Adam on 8,192 rows of a 1M x 64 table", 4, _rows("adam")),
    "rows-adagrad": Workload("Adagrad on the same rows", 1.5, _rows("adagrad")),
    "train-embeddings": Workload(
        "forward, backward and Adam on two such tables, 8,192 pairs",
        4,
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
        8,
        {"opreg": _optim("Adam", MANY)} | _FUSED_MANY,
    ),
    "optim-rmsprop-32M": Workload(
        "`nd.optim.RMSprop` on 2^25 floats",
        1.4,
        {
            "opreg": _optim("RMSprop", FLAT),
            "PyTorch": _torch("RMSprop", FLAT, foreach=True),
            "Optax": _optax("rmsprop", FLAT, decay=0.99, eps_in_sqrt=False),
        },
    ),
    "bridge-adam-300x1k": Workload(
        "the drop-in's Adam on 300 tensors of 1,024",
        4,
        {"opreg": _torch("Adam", MANY, DROP_IN)} | _FUSED_MANY,
    ),
    "bridge-rows-adam": Workload(
        "the drop-in's SparseAdam on 8,192 rows",
        8,
        {"opreg": Entry(DROP_IN, "torch.rows", ("adam",)), "PyTorch": _rows("adam")["PyTorch"]},
    ),
    "adam-int8-32M": Workload(
        "the drop-in's Adam with 8-bit states, against float32 and 8-bit ones",
        1.4,
        {
            "opreg": _torch("Adam", FLAT, DROP_IN, state_dtype="int8"),
            "PyTorch": _torch("Adam", FLAT, fused=True),
            "DeepSpeed": _deepspeed(FLAT),
            "torchao": _torch("AdamFp8", FLAT, "torchao.optim"),
        },
        tolerance=2**-3,  # the spacing of torchao's 8-bit floats
    ),
    "gpt2-clip-adamw": Workload(
        "clipping and AdamW on GPT-2's 124M parameters",
        1.35,
        {
            "opreg": _torch("AdamW", GPT2, DROP_IN, max_grad_norm=1.0),
            "PyTorch": _torch("AdamW", GPT2, how="clipped", fused=True),
            "DeepSpeed": _deepspeed(GPT2, "clipped", weight_decay=0.01),
        },
    ),
    "adafactor-16M": Workload(
        "Adafactor on five matrices, 2^24 floats in all",
        3,
        {
            "opreg": _torch("Adafactor", BLOCK, DROP_IN),
            "PyTorch": _torch("Adafactor", BLOCK),
            "Optax": _optax("adafactor", BLOCK),
        },
    ),
    "lamb-16M": Workload(
        "LAMB on the same",
        1.3,
        {
            "opreg": _torch("LAMB", BLOCK, DROP_IN, weight_decay=0.01),
            "torch.compile": Entry("torch", "torch.compiled_lamb", (BLOCK, 0.01)),
            "Optax": _optax("lamb", BLOCK, weight_decay=0.01),
        },
    ),
    "radam-16M": Workload(
        "RAdam on the same",
        1.3,
        {
            "opreg": _torch("RAdam", BLOCK, DROP_IN),
            "torch.compile": _torch("RAdam", BLOCK, how="compiled"),
            "Optax": _optax("radam", BLOCK),
        },
        checked_steps=8,  # It first divides in the sixth.
    ),
    "bags-adagrad": Workload(
        "26 tables of 200,000 x 64, 2,048 bags of 10 each: pooling, backward and row-wise Adagrad",
        1.5,
        {
            "opreg": _model("bags", "RowWiseAdagrad")["opreg"],
            "FBGEMM": Entry(FBGEMM, "layers.fused_bags"),
        },
    ),
    "bags-dict": Workload(
        "the same in one `EmbeddingDict`",
        2,
        {"opreg": _model("bags_dict")["opreg"], "FBGEMM": Entry(FBGEMM, "layers.fused_bags")},
    ),
    "bags-adam": Workload("the separate layers with SparseAdam", 8, _model("bags", "SparseAdam")),
    "tables-dense-adamw": Workload(
        "a whole step of dense AdamW on two 1M x 64 tables, 8,192 pairs",
        100,
        _model("dense_tables"),
        checked_steps=10,
    ),
    "tables-dense-l2": Workload(
        "50 steps of Adam with L2 decay on two 500,000 x 32 tables, and a read of all rows",
        10,
        _model("features", TWO_LARGE, "Adam", {"weight_decay": 1e-5, "fused": True}, False, 50),
        checked_steps=1,
    ),
    "tables-small": Workload(
        "a step of AdamW on the two small tables of MovieLens 100K",
        0.95,
        _model("features", MOVIELENS, "AdamW", {"fused": True}),
    ),
    "criteo-layers": Workload(
        "dense AdamW on Criteo's 26 tables as separate layers, against lazy Adagrad",
        1.5,
        {
            "opreg": _model("features", CRITEO, "AdamW", {})["opreg"],
            "PyTorch": _model("features", CRITEO, "Adagrad", {"sparse": True})["PyTorch"],
        },
        tolerance=None,
    ),
    "criteo-dict": Workload(
        "row-wise Adagrad on the same tables in one `EmbeddingDict`", 1.5, _criteo("RowWiseAdagrad")
    ),
    "criteo-dict-adamw": Workload(
        "dense AdamW on that, against row-wise Adagrad", 1, _criteo("AdamW"), tolerance=None
    ),
    "step-perceptron": Workload(
        "a whole step of a perceptron of 4M weights under AdamW, in batches of 64",
        1,
        _model("perceptron", 1),
        checked_steps=40,
    ),
    "step-perceptron-crowded": Workload(
        "the same with four threads a core", 1, _model("perceptron", 4), checked_steps=40
    ),
    "step-recommender": Workload(
        "a whole step of eight tables of bags and a perceptron under Adam, in batches of 512",
        1,
        _model("recommender", 1),
        checked_steps=40,
    ),
    "step-recommender-crowded": Workload(
        "the same with four threads a core", 1, _model("recommender", 4), checked_steps=40
    ),
}
