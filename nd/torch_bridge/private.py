"""The names of PyTorch's that are not public, and that opreg rests on.

tests/nd/torch_bridge/test_private.py notices when one changes.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, TypeVar

import torch
from torch._library.custom_ops import CustomOpDef
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_map", "tree_map_only", "tree_unflatten"]

T = TypeVar("T", bound=torch.Tensor)
Operator: TypeAlias = torch._ops.OpOverload
Block: TypeAlias = Callable[[], AbstractContextManager[None]]

NATIVE_LIBRARY: str = torch._C.__file__
without_torch_function: Block = torch._C.DisableTorchFunctionSubclass
"""In this block no subclass's __torch_function__ is called."""
without_dispatch: Block = torch._C._DisableTorchDispatch
"""And in this one, no __torch_dispatch__."""
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
"""As a subclass's __torch_function__, it leaves all to __torch_dispatch__."""
without_modes: Block = _disable_current_modes
"""In this one, a tracer that is under way sees nothing."""
IS_PARAMETER = "_is_param"
"""A tensor with this attribute counts as a torch.nn.Parameter."""
TensorGuards = getattr(getattr(torch._C._dynamo, "guards", None), "TensorGuards", None)
"""Compares a list of tensors with an earlier one in a single native call, and holds neither."""

subclass_of: Callable[[type[T], torch.Tensor, bool], T] = torch.Tensor._make_subclass
"""A tensor of a subclass on another's memory, given whether it requires a gradient."""
wrapper_of: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
"""One without memory, given a shape, `dtype` and `device`."""
multiply_each: Callable[[list[torch.Tensor], torch.Tensor], None] = torch._foreach_mul_
"""Multiplies many tensors in place by one number, in few launches."""
_use_count = torch._C._storage_Use_Count


def storage_handle(storage: torch.UntypedStorage) -> int:
    handle: int = storage._cdata
    return handle


def tensors_on(handle: int) -> int:
    """How many tensors lie on a storage. Its Python object, which must be alive, is none."""
    count: int = _use_count(handle)
    return count - 1


def is_held_natively(leaf: torch.Tensor) -> bool:
    """Whether native code, such as a scripted module, holds a tensor beside autograd's own node."""
    with torch.inference_mode(False):
        node = torch.autograd.graph.get_gradient_edge(leaf) if leaf.requires_grad else None
    return bool(leaf._use_count() > 1 + (node is not None))  # type: ignore[attr-defined]


def copy_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    """The two then share their dicts of hooks, so the hooks' handles still work."""
    if source._backward_hooks is not None:
        target._backward_hooks = source._backward_hooks
    if source._post_accumulate_grad_hooks is not None:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks


def is_transformed() -> bool:
    """Whether torch.func, forward mode, a tracer or a dispatch mode must see each operator."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
        or is_tracing()
    )


def unrecorded() -> AbstractContextManager[object]:
    """A block whose operators stay out of any graph that is being traced."""
    if not torch._C._len_torch_dispatch_stack():
        return nullcontext()
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    return disable_proxy_modes_tracing()


is_tracing: Callable[[], bool] = torch._C._is_tracing
has_storage: Callable[[torch.Tensor], bool] = torch._C._has_storage
"""False for the batched tensors of a vectorized backward pass."""


@functools.cache
def written_arguments(operator: Operator) -> frozenset[int | str]:
    """The positions and the names of the arguments that it writes."""
    arguments = enumerate(operator._schema.arguments)
    written = [
        (at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write
    ]
    return frozenset(key for pair in written for key in pair)


def unchecked_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Function.apply without what it adds for torch.func, which costs as much as a small lookup."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def before_data_is_assigned(hook: Callable[[torch.Tensor, torch.Tensor], None]) -> object:
    """Has `first.data = second` call hook(first, second), where either has __torch_dispatch__.

    That assignment takes the memory without any operator but this check. Keep the result alive.
    """
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def checked(first: torch.Tensor, second: torch.Tensor) -> object:
        with without_torch_function():
            hook(first, second)
            with without_dispatch():
                return check(first, second)

    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    library.impl(check, checked, "PythonTLSSnapshot")  # type: ignore[no-untyped-call]
    return library


def parts_of(custom: CustomOpDef) -> tuple[Operator, torch.library.Library]:
    """The operator that a custom op has made, and the library that holds its kernels."""
    return custom._opoverload, custom._lib


def destroy(library: torch.library.Library) -> None:
    """Takes back all that it has registered."""
    library._destroy()  # type: ignore[no-untyped-call]


def leave_out_of_ddp(leaves_out: Callable[[torch.Tensor, Any], bool]) -> None:
    """Has each new DistributedDataParallel ignore the parameters for which a function is true.

    That gets the wrapper's process group too. A list of names on the module, which is PyTorch's
    own way, would not count once the module is part of a larger one.
    """

    def on_submodule(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
        if not isinstance(parent, DistributedDataParallel) or name != "module" or module is None:
            return
        left_out = {p for p in parent._module_parameters if leaves_out(p, parent.process_group)}
        for key, param in module.named_parameters(remove_duplicate=False):
            if param in left_out:  # In one place, the module's own parameters get a dot in front.
                parent.parameters_to_ignore.update([key, f".{key}"])
        parent._module_parameters = [p for p in parent._module_parameters if p not in left_out]
        if left_out and not any(param.requires_grad for param in parent._module_parameters):
            raise RuntimeError("DistributedDataParallel is not needed: it would train nothing")

    torch.nn.modules.module.register_module_module_registration_hook(on_submodule)


def is_flat_shard(param: torch.Tensor) -> bool:
    """Whether FSDP1 has made it a stretch of a flat array."""
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


def is_sharded_by_fsdp(module: torch.nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it does more than its forward()."""
    shared = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
    )


_hooks_for_others: list[object] = []


def before_other_optimizers_step(hook: Callable[..., None]) -> None:
    """Registers a hook that leaves our optimizers alone, so that they need not call it."""
    _hooks_for_others.append(register_optimizer_step_pre_hook(hook))


def is_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or a profiler would notice its step."""
    shared = sys.modules["torch.optim.optimizer"]
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or len(shared._global_optimizer_pre_hooks) > len(_hooks_for_others)
        or shared._global_optimizer_post_hooks
        or torch.autograd.profiler._is_profiler_enabled
    )
