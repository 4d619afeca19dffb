"""torch.optim's class of the same name, which steps the parameters that kernels cannot."""

import collections
import inspect
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from nd.torch_bridge.dtensor import local
from nd.torch_bridge.memory import lists_elements, obstacle
from nd.update.members import STEP
from nd.update.parameters import Groups

ANY_WAY = ("foreach", "fused")
"""They choose among PyTorch's implementations, and each of our steps is both."""


class TorchFallback:
    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self.positional = inspect.getfullargspec(kind.__init__).args[2:]
        self.keywords = inspect.signature(kind).parameters.keys() - {"params", *ANY_WAY}
        self.defaults: dict[str, Any] = self.made([_any_matrix()], {}).defaults
        """Has the keys of its groups."""
        self.counts = kind.__name__ not in ("SGD", "Muon")
        self.sparse_only = kind is torch.optim.SparseAdam
        """It counts in an int, and leaves alone each element that a gradient does not list."""

    def made(self, params: list[Any], options: Mapping[str, Any]) -> Any:
        """An instance, with those of the options that its constructor takes."""
        return self.kind(params, **{name: options[name] for name in self.keywords & options.keys()})

    def refusal(self, options: Mapping[str, Any]) -> str | None:
        """What its constructor says against some options."""
        try:
            self.made([_any_matrix()], options)
        except (ValueError, TypeError, RuntimeError, IndexError) as error:
            return str(error)
        return None

    def step(self, optimizer: torch.optim.Optimizer, groups: Groups) -> None:
        """Steps these groups on the optimizer's states, without its hooks."""
        stand_in = object.__new__(self.kind)
        vars(stand_in).update(vars(optimizer), param_groups=groups)
        vars(stand_in).update(grad_scale=None, found_inf=None)  # Our step has seen to them.
        for group in groups:
            for param in group["params"]:
                if STEP in (state := optimizer.state.get(param, ())):
                    self._place_count(state, group, param)
        step = self.kind.step
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(stand_in)

    def _place_count(self, state: dict[str, Any], group: Mapping[str, Any], param: Any) -> None:
        """Gives it the form that PyTorch's own load_state_dict would have."""
        if self.sparse_only:
            state[STEP] = int(state[STEP])
        elif (group.get("fused") or group.get("capturable")) and state[STEP].device != param.device:
            state[STEP] = state[STEP].to(param.device, torch.float32)


def _any_matrix() -> torch.Tensor:
    return torch.zeros(1, 1, device="cpu")


def obstacles(
    groups: Groups,
    states: Mapping[Any, Any],
    beyond_kernels: Callable[[Mapping[str, Any]], str | None],
    *,
    by_element: bool,
) -> dict[Any, str]:
    """The parameters that kernels cannot step, each with the reason.

    by_element says that a gradient which lists single elements must not touch the rest of a row.
    """
    listed = collections.Counter(param for group in groups for param in group["params"])
    counts = collections.Counter(id(states.get(param, {}).get(STEP)) for param in listed)

    def reason(param: Any, option: str | None) -> str | None:
        count = states.get(param, {}).get(STEP)
        if option:
            return f"{option} is not supported by the kernels"
        if listed[param] > 1:
            return "it is listed twice"
        if isinstance(count, torch.Tensor) and counts[id(count)] > 1:
            return "it shares its count with another parameter"
        if not (param.is_floating_point() or param.is_complex()) or param.itemsize < 2:
            return f"{param.dtype} is not supported"
        if by_element and lists_elements(param.grad):
            return "its gradient lists single elements"
        return obstacle(local(param))

    options = zip(groups, map(beyond_kernels, groups), strict=True)
    found = ((p, reason(p, option)) for group, option in options for p in group["params"])
    return {param: why for param, why in found if why}


def narrowed(groups: Groups, params: Container[Any], *, within: bool) -> Groups:
    """The groups with only these parameters, or with only the others."""

    def narrow(group: Mapping[str, Any]) -> dict[str, Any]:
        kept = [at for at, param in enumerate(group["params"]) if (param in params) == within]
        lists = [key for key in ("params", "param_names") if key in group]
        return {**group, **{key: [group[key][at] for at in kept] for key in lists}}

    return list(map(narrow, groups))
