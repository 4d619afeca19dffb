"""The one subclass of torch.optim.Optimizer that serves every optimizer."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch

from nd.optim import saved
from nd.optim.engine import Engine
from nd.optim.members import STEP
from nd.optim.method import HasMethod
from nd.optim.pytorch import tensors
from nd.optim.pytorch.products import with_pytorch
from nd.optim.pytorch.threads import on_pytorchs_threads
from nd.optim.states import State, States
from opreg.core.dtypes import DType
from opreg.core.errors import OpregValueError, did_you_mean, placed, warn
from opreg.core.inference import Shape
from opreg.rules.products import multiplier

_TENSORS = tensors.Tensors()
_BUFFER = "momentum_buffer"
_REFUSED = {
    "differentiable": "autograd cannot see into the kernels",
}
# PyTorch and its schedulers put these in groups.
_THEIRS = {"params", "param_names", "initial_lr", "max_lr", "min_lr", "swa_lr"}
_THEIRS |= {"max_momentum", "base_momentum", "decoupled_weight_decay"}


class Optimizer(HasMethod, torch.optim.Optimizer):
    """Updates Parameters in place, through their own memory.

    foreach and fused are accepted with any value, since every step is both.
    """

    _extras: ClassVar[Mapping[str, Any]] = {
        "foreach": None,
        "fused": None,
        "differentiable": False,
    }

    def __init__(self, /, params: Iterable[Any], *args: Any, **options: Any) -> None:
        with placed(type(self).__name__):
            defaults = self._bound(args, options)
        self._engine, self.skipped_steps = Engine(self._method, _TENSORS), 0
        super().__init__(params, defaults)
        self.state: Any = States(self.state)
        self._engine.enrol(self.param_groups, self.state)

    def __getstate__(self) -> dict[str, Any]:
        own = {"skipped_steps": self.skipped_steps, "_sparse": list(self._engine.sparse)}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state, self._engine = dict(state), Engine(self._method, _TENSORS)
        self._engine.sparse.update(state.pop("_sparse", ()))
        super().__setstate__(state)
        self._engine.enrol(self.param_groups, self.state)

    @property
    def grad_norm(self) -> float | None:
        """The last step's norm of all gradients, if max_grad_norm or skip_nonfinite needed it."""
        return self._engine.grad_norm

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in PyTorch, but a parameter that is listed twice is an error."""
        with placed(type(self).__name__):
            if isinstance(param_group, dict):
                self._check_group(param_group)
        super().add_param_group(param_group)
        self._engine.enrol(self.param_groups[-1:], self.state)

    def _check_group(self, group: dict[str, Any]) -> None:
        options = {**self.defaults, **group}
        self._method.read(options)
        _check_honoured(options)
        # Groups may carry keys of the user's own, so only a likely slip is pointed out.
        for name in group.keys() - self._method.params.keys() - self._extras.keys() - _THEIRS:
            if hint := did_you_mean(name, self._method.params):
                warn(f"{type(self).__name__} ignores the group's key {name!r}{hint}")
        if isinstance(group["params"], torch.Tensor | set):
            return
        group["params"], seen = list(group["params"]), set()
        for at, item in enumerate(group["params"]):
            name, param = item if isinstance(item, tuple) else (at, item)
            if id(param) in seen:
                raise OpregValueError(f"parameter {name!r} is listed twice in one group")
            seen.add(id(param))

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """PyTorch's wrapper costs as much as a small step, so it runs only when watched."""
        wrapped = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, /, *args: Any, **keywords: Any) -> Any:
            return (wrapped if _is_watched(self) else func)(self, *args, **keywords)

        return step

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a gradient. Returns what closure does, called first."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with placed(type(self).__name__), contextlib.ExitStack() as stack:
            for group in self.param_groups:
                _check_honoured(group)
            stack.enter_context(on_pytorchs_threads())
            stack.callback(multiplier.reset, multiplier.set(with_pytorch))
            for device in tensors.cuda_devices(self.param_groups):
                stack.enter_context(tensors.on_current_stream(device))
            if not self._engine.step(self.param_groups, self.state, self._skips):
                self.skipped_steps += 1
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch, and in the form that its optimizer of the same name loads."""

        def convert(_: object, packed: dict[str, Any]) -> None:
            for group, keys in zip(self.param_groups, packed["param_groups"], strict=True):
                for param, key in zip(group["params"], keys["params"], strict=True):
                    if key in packed["state"]:
                        packed["state"][key] = self._exported(param, packed["state"][key])

        with self.register_state_dict_post_hook(convert, prepend=True):
            return super().state_dict()

    def _exported(self, param: Any, state: dict[str, Any]) -> dict[str, Any]:
        # PyTorch's SparseAdam counts in an int.
        count = int if self._method.name == "sparse_adam" else _count
        state = {name: count(value) if name == STEP else value for name, value in state.items()}
        # Its Nesterov step cannot add a dense buffer to a sparse gradient.
        if self._method.name == "sgd" and param in self._engine.sparse and _BUFFER in state:
            state[_BUFFER] = state[_BUFFER].to_sparse(1)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Matches parameters by name if both sides have names, and keeps the states' precision.

        The states are copied. If anything does not fit, nothing changes.
        """
        states = States()
        sparse = []

        # PyTorch's own method would cast and share the states. It is left the groups and the hooks.
        def take_states(_: object, source: dict[str, Any]) -> dict[str, Any]:
            with placed(f"{type(self).__name__}.load_state_dict"):
                matched = saved.match(self._method, self.param_groups, source, _shape_of)
                for options in matched.options:
                    _check_honoured(options)
            for param, state in matched.states:
                states[param] = State(
                    (name, _count(value) if name == STEP else tensors.copy_for(value, param))
                    for name, value in state.items()
                )
                if any(name != STEP and value.is_sparse for name, value in state.items()):
                    sparse.append(param)
            pairs = zip(matched.options, self.param_groups, strict=True)
            groups = [{**own, "params": list(range(len(group["params"])))} for own, group in pairs]
            return {"state": {}, "param_groups": groups}

        def put_states(_: object) -> None:
            self.state = states
            self._engine.enrol(self.param_groups, states)
            self._engine.sparse.update(sparse)

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(put_states, prepend=True),
        ):
            super().load_state_dict(state_dict)


def _is_watched(optimizer: Any) -> bool:
    """Whether a hook or a profiler would notice a step. PyTorch has no public way to ask."""
    shared = sys.modules["torch.optim.optimizer"]
    try:
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or shared._global_optimizer_pre_hooks
            or shared._global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
    except AttributeError:
        return True


def _count(value: Any) -> torch.Tensor:
    """A step count in the type that PyTorch gives it, unless that cannot hold it."""
    count = float(value)
    return torch.tensor(
        count, dtype=torch.float32 if count < 2**24 else torch.float64, device="cpu"
    )


def _shape_of(value: Any) -> tuple[Shape, DType]:
    dtype = tensors.dtype_of(value)
    return tuple(value.shape), dtype


def _check_honoured(options: Mapping[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        if options.get(name):
            raise OpregValueError(f"{name}=True is not supported: {reason}")
