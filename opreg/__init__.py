"""An operator registry with two fronts, arrays and symbols. `import opreg as mx` reads as MXNet."""

import sys
from typing import TYPE_CHECKING, Any

from opreg import base, kernel, parsers
from opreg.core.aliases import Aliases
from opreg.core.annotations import (
    Array,
    Bound,
    Decay,
    Epsilon,
    Momentum,
    Rate,
    Rescale,
    Static,
    StepCount,
)
from opreg.core.errors import (
    OpregAttributeError,
    OpregError,
    OpregWarning,
    StorageFallbackWarning,
    did_you_mean,
)
from opreg.core.gradient import per_input
from opreg.core.inference import output_shape
from opreg.core.packages import check_not_shadowed, import_own
from opreg.core.params import Param
from opreg.core.record import Input, Op
from opreg.core.registry import get_op, list_ops, register
from opreg.device import launcher
from opreg.device.context import Context, cpu, cpu_pinned, cpu_shared, current_context, gpu
from opreg.device.gpus import num_gpus
from opreg.device.threads import get_num_threads, set_num_threads
from opreg.kernel import clip
from opreg.kernel.tracer import ColumnState, GlobalState, RowState, State, Tensor, TensorState
from opreg.rules import array_op, elementwise_op, update_op
from opreg.rules.layouts import Initial
from opreg.runtime.compute import array_compute, on_every_device

if TYPE_CHECKING:
    import nd as nd
    import sym as sym

__version__ = "0.1.0"

MXNetError = OpregError

# Both fronts import these two, and would fail obscurely on a user's module of the same name.
check_not_shadowed("operators")
check_not_shadowed("nd")

if launcher.launched_rank() is not None:
    launcher.end_job_on_failure(launcher.launched_rank())

# The fronts, under MXNet's names. Each is imported when first asked for, be it as an attribute
# or by `import opreg.NAME`.
_FRONTS = {
    "nd": "nd",
    "ndarray": "nd",
    "context": "opreg.device.context",
    "autograd": "nd.autograd",
    "random": "nd.random",
    "optimizer": "nd.optimizer",
    "lr_scheduler": "nd.lr_scheduler",
    "torch_optim": "nd.optim.pytorch",
    "torch_ops": "nd.torch_ops",
    "torch_nn": "nd.tables.pytorch",
    "kv": "nd.kvstore",
    "kvstore": "nd.kvstore",
    "io": "nd.io",
    "metric": "nd.metric",
    "operator": "nd.operator",
    "callback": "sym.callback",
    "test_utils": "sym.test_utils",
    "init": "nd.initializer",
    "initializer": "nd.initializer",
    "sym": "sym",
    "symbol": "sym",
    "name": "sym.name",
    "viz": "sym.visualization",
    "visualization": "sym.visualization",
    "model": "sym.model",
    "mod": "sym.module",
    "module": "sym.module",
    "testing": "opreg.testing",
}
_MEMBERS = dict.fromkeys(("AttrScope", "is_np_shape", "np_shape", "set_np_shape"), "sym")
sys.meta_path.insert(0, Aliases(__name__, _FRONTS))

__all__ = [
    "Array",
    "Bound",
    "ColumnState",
    "Context",
    "Decay",
    "Epsilon",
    "GlobalState",
    "Initial",
    "Input",
    "MXNetError",
    "Momentum",
    "Op",
    "OpregError",
    "OpregWarning",
    "Param",
    "Rate",
    "Rescale",
    "RowState",
    "State",
    "Static",
    "StepCount",
    "StorageFallbackWarning",
    "Tensor",
    "TensorState",
    "array_compute",
    "array_op",
    "base",
    "clip",
    "cpu",
    "cpu_pinned",
    "cpu_shared",
    "current_context",
    "elementwise_op",
    "get_num_threads",
    "get_op",
    "gpu",
    "kernel",
    "list_ops",
    "num_gpus",
    "on_every_device",
    "output_shape",
    "parsers",
    "per_input",
    "register",
    "set_num_threads",
    "update_op",
]


def __getattr__(name: str) -> Any:
    if name in _FRONTS:
        found = import_own(_FRONTS[name])
    elif name in _MEMBERS:
        found = getattr(import_own(_MEMBERS[name]), name)
    else:
        raise OpregAttributeError(f"opreg has no attribute {name!r}{did_you_mean(name, __dir__())}")
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return sorted([*__all__, *_FRONTS, *_MEMBERS])
