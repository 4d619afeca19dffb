"""Takes GradScaler's verdict on the device, so that the host need not wait for it.

As in PyTorch, fused=True asks for that, since wrappers can then no longer tell a skipped step by
whether step() was called. So does capturable=True.
"""

import torch

from nd.torch_bridge import private
from nd.torch_bridge.memory import shared
from nd.torch_bridge.running import gpus_of
from nd.update.method import Method
from nd.update.parameters import Groups, params_of
from opreg.core.dtypes import FLOAT32
from opreg.core.errors import OpregError
from opreg.storage import Dense


class Scaling:
    def __init__(self, method: Method) -> None:
        self._method, self._can_count = method, False
        self.allowed = True
        """Programs switch it off for PyTorch's fused optimizers, and so may for ours."""
        self._vetoes: dict[torch.device, tuple[torch.Tensor, Dense]] = {}
        """The scaler's own tensor is new in each step, and a prepared call needs one address."""

    def suits(self, groups: Groups) -> bool:
        """Whether it was asked for, and all gradients are ordinary ones on one GPU."""
        if not (self.allowed and all(g.get("fused") or g.get("capturable") for g in groups)):
            return False
        params = _with_gradients(groups)
        if not (all(map(_is_ordinary, params)) and len({each.device for each in params}) == 1):
            return False
        return bool(gpus_of(params[:1])) and self._kernels_can_count(groups)

    def _kernels_can_count(self, groups: Groups) -> bool:
        """The host cannot count steps that it does not know to have been taken."""
        try:
            self._can_count = self._can_count or bool(self._method.read(groups[0], counted=True))
        except OpregError:
            return False
        return True

    def unscale(self, groups: Groups, scale: torch.Tensor | None, found_inf: torch.Tensor) -> Dense:
        """Divides the gradients by the scale, if there is one, and returns the step's veto."""
        gradients = [each.grad for each in _with_gradients(groups) if each.grad is not None]
        device = gradients[0].device
        with torch.no_grad():
            if device not in self._vetoes:
                with torch.inference_mode(False):
                    veto = torch.empty((), dtype=torch.float32, device=device)
                self._vetoes[device] = veto, shared(veto, FLOAT32)
            veto, memory = self._vetoes[device]
            veto.copy_(found_inf.reshape(()))
            if scale is not None:
                private.multiply_each(gradients, scale.double().reciprocal().float().to(device))
        return memory


def _with_gradients(groups: Groups) -> list[torch.Tensor]:
    return [param for param in params_of(groups) if param.grad is not None]


def _is_ordinary(param: torch.Tensor) -> bool:
    """The scaler refuses float16, whose gradients would underflow, only if it unscales them."""
    gradient = param.grad
    return (
        type(param) in (torch.Tensor, torch.nn.Parameter)
        and type(gradient) is torch.Tensor
        and gradient.layout is torch.strided
        and gradient.dtype is not torch.float16
    )
