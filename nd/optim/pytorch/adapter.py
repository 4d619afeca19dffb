"""The one subclass of torch.optim.Optimizer that serves every optimizer."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import torch

from nd.optim.pytorch import saving, tensors
from nd.optim.pytorch.fallback import TorchFallback, narrowed, obstacles
from nd.optim.pytorch.options import Options
from nd.optim.pytorch.scaling import Scaling
from nd.optim.pytorch.zero import Zero
from nd.tables.pytorch.sharded.saving import spread_states
from nd.tables.pytorch.sharded.steps import together
from nd.tables.pytorch.watched import table_of
from nd.torch_bridge import private
from nd.torch_bridge.dtensor import calling_zero
from nd.torch_bridge.memory import NO_CUPY, never_compiled
from nd.torch_bridge.products import with_pytorch
from nd.torch_bridge.running import as_pytorch_runs, gpus_of
from nd.update.engine import Engine
from nd.update.method import HasMethod, Method
from nd.update.parameters import Groups, label_of
from nd.update.reach import is_elementwise
from nd.update.states import States
from opreg.core.errors import OpregError, OpregValueError, placed, warn
from opreg.core.scopes import setting
from opreg.rules.products import multiplier
from opreg.storage import Dense

T = TypeVar("T")


class FusedOptimizer(HasMethod, torch.optim.Optimizer):
    """Updates Parameters in place, through their own memory.

    A class that torch.optim has too derives from that one, its fallback.
    """

    _extras: ClassVar[Mapping[str, Any]] = {"foreach": None, "fused": None, "differentiable": False}
    _example = """weight = torch.nn.Parameter(torch.ones(4, 3))
weight.sum().backward()
optimizer = mx.torch_optim.{name}([weight])"""
    _options: ClassVar[Options]
    _fallback: ClassVar[TorchFallback | None] = None
    _zero: Zero | None = None
    _has_flat_shards = False
    _mixed = False
    """In the last step, some parameters were left to the fallback."""

    def __init_subclass__(cls, method: Method | None = None) -> None:
        if method:
            last = cls.__bases__[-1]
            cls._fallback = None if issubclass(last, FusedOptimizer) else TorchFallback(last)
            # A user's own rule keeps the ranges that it declares.
            cls._options = Options(
                method, cls._fallback, lenient=cls.__module__.startswith(__package__)
            )
            cls._extras, method = cls._options.extras, cls._options.method
        super().__init_subclass__(method)

    def __init__(self, /, params: Iterable[Any], *args: Any, **options: Any) -> None:
        with placed(type(self).__name__):
            defaults = self._options.checked(args, options)
        ranks = calling_zero()
        self._zero, self.skipped_steps = Zero(ranks) if ranks else None, 0
        if not isinstance(params, torch.Tensor):
            params = list(params)
            if params and not isinstance(params[0], dict):
                params = [self._options.group({"params": params})]
        torch.optim.Optimizer.__init__(self, params, defaults)
        self.state: Any = States(self.state)
        if self._fallback:
            self._begin(self._fallback)

    def _begin(self, fallback: TorchFallback) -> None:
        """Does what the fallback's constructor does beside checking options."""
        # Adagrad's makes the states, so that processes can share them before any step.
        eager, foreign = fallback.kind is torch.optim.Adagrad, self._obstacles()
        for group in (
            narrowed(self.param_groups, foreign, within=True) if eager else self.param_groups
        ):
            options = {
                k: group[k] for k in ("differentiable", "initial_accumulator_value") if k in group
            }
            if params := list(dict.fromkeys(group["params"])):
                self.state.update(fallback.made(params, options).state)
        if eager:
            params = [param for group in self.param_groups for param in group["params"]]
            later = {*foreign, *filter(table_of, params)}
            groups = narrowed(self.param_groups, later, within=False)
            with placed(type(self).__name__):
                _in_pytorch(self._engine.begin, groups, self.state)

    @functools.cached_property
    def _front(self) -> tensors.Tensors:
        return tensors.Tensors(type(self).__name__, by_element=self._by_element)

    @functools.cached_property
    def _engine(self) -> Engine[torch.Tensor]:
        return Engine(self._method, self._front, self._zero.ranks if self._zero else None)

    @functools.cached_property
    def _scaling(self) -> Scaling:
        return Scaling(self._method)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If so, GradScaler calls step() in any case, and sets `grad_scale` and `found_inf`."""
        return not (self._mixed or self._zero) and self._scaling.suits(self.param_groups)

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, allowed: bool) -> None:
        self._scaling.allowed = allowed

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "state" and "param_groups" in vars(self):
            self._engine.attach(self.param_groups, self.state)

    def __getstate__(self) -> dict[str, Any]:
        own = {"skipped_steps": self.skipped_steps, "_sparse": list(self._engine.sparse)}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        self._engine.reset()
        self._engine.sparse.update(state.pop("_sparse", ()))
        torch.optim.Optimizer.__setstate__(self, state)
        lacking = {**self._method.defaults, **self._extras}
        self.param_groups[:] = [
            self._options.group({**lacking, **group, **self._options.fixed})
            for group in self.param_groups
        ]
        self._engine.attach(self.param_groups, self.state)

    @property
    def grad_norm(self) -> float | None:
        """The last step's norm of all gradients, if max_grad_norm or skip_nonfinite needed it."""
        return self._engine.grad_norm

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in PyTorch, but a bad option is an error at once, and a misspelt one a warning."""
        given = dict(param_group) if isinstance(param_group, dict) else {}
        with placed(type(self).__name__):
            if given:
                self._method.read({**self.defaults, **given})
        super().add_param_group(param_group)
        self._has_flat_shards |= any(map(private.is_flat_shard, param_group["params"]))
        self._check_flat_shards()
        self._options.trim(param_group, self._options.only_ours.keys() - given.keys())
        self._options.point_out_slips(param_group, type(self).__name__)
        for name, value in self._method.read(param_group).recipe.first_shown().items():
            param_group.setdefault(name, value)
        if isinstance(self.state, States):  # Otherwise the constructor has yet to make it so.
            self._engine.attach([param_group], self.state)

    def _check_flat_shards(self) -> None:
        if not self._has_flat_shards:
            return
        for group in self.param_groups:
            setup = self._method.read(group)
            if self._options.spanning(group) or not is_elementwise(setup):
                raise OpregValueError(
                    f"{type(self).__name__}: FSDP1 shows each rank a flat piece of the parameters, "
                    "so no norm, row or matrix can be seen whole; use fully_shard"
                )

    @never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in PyTorch, whose own loop would call into Python for each table's weight."""
        if not set_to_none or private.is_observed(self):
            return super().zero_grad(set_to_none)
        with private.without_torch_function():
            for group in self.param_groups:
                for param in group["params"]:
                    if param.grad is not None:
                        param.grad = None
        return None

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """PyTorch's wrapper costs as much as a small step, so it runs only when watched."""
        wrapped = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: FusedOptimizer, /, *args: Any, **keywords: Any) -> Any:
            return (wrapped if private.is_observed(self) else func)(self, *args, **keywords)

        return step

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a gradient. Returns what closure does, called first."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._check_flat_shards()
        ranks = together(self._engine, self._method, self.param_groups, self.state)
        with self._engine.guard, placed(type(self).__name__), ranks:
            found_inf, veto = vars(self).get("found_inf"), None
            if found_inf is not None:
                scale = vars(self).get("grad_scale")
                veto = self._scaling.unscale(self.param_groups, scale, found_inf)
            # Looking for obstacles takes time, and the engine's refusal reveals most of them.
            suspect = self._mixed or any(map(self._options.beyond_kernels, self.param_groups))
            foreign = self._obstacles() if suspect else {}
            if not foreign:
                try:
                    self._step(self.param_groups, veto)
                except OpregError:
                    if not (foreign := self._obstacles()):
                        raise
            if foreign and not found_inf:
                self._step_apart(foreign)
            self._mixed = bool(foreign)
        return loss

    @property
    def _by_element(self) -> bool:
        return bool(self._fallback and self._fallback.sparse_only)

    def _obstacles(self) -> dict[Any, str]:
        beyond = self._options.beyond_kernels
        return obstacles(self.param_groups, self.state, beyond, by_element=self._by_element)

    def _step(self, groups: Groups, veto: Dense | None = None) -> None:
        zero = self._zero
        with zero.joined(groups, self.state) if zero else contextlib.nullcontext(groups) as joined:
            done = functools.partial(self._engine.carry, self.param_groups, self.state)
            step = functools.partial(self._engine.step, veto=veto)
            if not _in_pytorch(step, joined, self.state, self._skips, done):
                self.skipped_steps += 1

    def _switch(self, training: bool) -> None:
        with placed(type(self).__name__):
            _in_pytorch(self._engine.switch, self.param_groups, self.state, training)

    def _step_apart(self, foreign: Mapping[Any, str]) -> None:
        """Kernels step what they can, and PyTorch's own code the rest."""
        spanning = next(filter(None, map(self._options.spanning, self.param_groups)), None)
        for number, group in enumerate(self.param_groups):
            ours = spanning or self._options.beyond_fallback(group)
            for at, param in enumerate(group["params"] if ours or not self._fallback else ()):
                if param in foreign and param.grad is not None:
                    lacks = f", and PyTorch's own step lacks {ours}" if self._fallback else ""
                    raise OpregValueError(f"{label_of(group, number, at)}: {foreign[param]}{lacks}")
        if NO_CUPY in foreign.values() and not self._mixed:
            warn(f"{NO_CUPY}; without it, PyTorch's own code takes the steps")
        self._step(narrowed(self.param_groups, foreign, within=False))
        if self._fallback:
            self._fallback.step(self, narrowed(self.param_groups, foreign, within=True))

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch, and in the form that its optimizer of the same name loads."""

        def convert(_: object, packed: dict[str, Any]) -> None:
            tables = {param: table_of(param) for param in self._engine.sparse}
            sparse = {param for param, table in tables.items() if not table or table.sparse}
            saving.export(packed, self.param_groups, self._fallback, sparse)
            spread_states(packed, self.param_groups)

        with self._engine.guard, self.register_state_dict_post_hook(convert, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Matches parameters by name if both sides have the same, and keeps the states' precision.

        The states are copied. If anything does not fit, nothing changes.
        """
        found: list[saving.Loaded] = []

        # PyTorch's own method would cast and share the states. It is left the groups and the hooks.
        def take_states(_: object, source: dict[str, Any]) -> dict[str, Any]:
            with placed(f"{type(self).__name__}.load_state_dict"):
                found.append(saving.loaded(self._method, self._front, self.param_groups, source))
            return {"state": {}, "param_groups": found[0].groups}

        def put_states(_: object) -> None:
            self.state = found[0].states
            self._engine.sparse.update(found[0].sparse)

        with (
            self._engine.guard,
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(put_states, prepend=True),
        ):
            super().load_state_dict(state_dict)


def _in_pytorch(work: Callable[..., T], groups: Groups, *more: object) -> T:
    """Does work whose kernels run on PyTorch's threads or streams, and use its matrix products."""
    with private.without_torch_function():
        gpus = gpus_of(param for group in groups for param in group["params"])
        with as_pytorch_runs(*gpus), setting(multiplier, with_pytorch):
            return work(groups, *more)
