"""A rule's matrix products, by PyTorch: it has them in 16 bits, and on its own threads."""

import functools
from collections.abc import Callable

import torch

from nd.optim.pytorch.memory import tensor_over
from opreg.kernel.matrices import Product
from opreg.rules.products import Matrices
from opreg.runtime.compute import Step


def with_pytorch(product: Product, matrices: Matrices) -> Step:
    out, left, right, *addend = (tensor_over(each) for each in matrices if each)
    first, second = (x.mT if t else x for x, t in zip((left, right), product.across, strict=True))
    function: Callable[..., torch.Tensor] = torch.addmm if out.ndim == 2 else torch.baddbmm
    multiply = functools.partial(function, beta=product.beta if addend else 0, alpha=product.alpha)
    operands = (*(addend or [out]), first, second)

    def natively() -> None:
        multiply(*operands, out=out)

    def widened() -> None:
        wide = [each.float() for each in operands]
        out.copy_(multiply(*wide, out=wide[0]))

    emulated = out.is_cpu and out.itemsize == 2 and not _has_instructions(product.dtype)
    return widened if emulated else natively


@functools.cache
def _has_instructions(dtype: str) -> bool:
    """Without them, a product in float32 is many times faster, and is rounded to the same."""
    names = ("avx512_bf16", "amx_bf16", "bf16") if dtype == "bfloat16" else ("amx_fp16",)
    return any(map(torch.cpu.get_capabilities().get, names))
