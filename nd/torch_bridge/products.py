"""A rule's matrix products, by PyTorch: it has them in 16 bits, and on its own threads."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from nd.torch_bridge.memory import tensor_over
from opreg.kernel.matrices import Product
from opreg.rules.products import Matrices
from opreg.runtime.compute import Step

# Sizes, in multiplications. Unless it is tiny, PyTorch hands a 16-bit product to a library, which
# takes longer to set a small one up than float32 takes to do it.
_TINY, _SMALL, _LARGE, _STRIPS = 1 << 12, 1 << 18, 1 << 30, 4


def with_pytorch(product: Product, matrices: Matrices) -> Step:
    out, left, right, *addend = (tensor_over(each) for each in matrices if each)
    first, second = (x.mT if t else x for x, t in zip((left, right), product.across, strict=True))
    function: Callable[..., torch.Tensor] = torch.addmm if out.ndim == 2 else torch.baddbmm
    multiply = functools.partial(function, beta=product.beta if addend else 0, alpha=product.alpha)
    operands = (*(addend or [out]), first, second)
    natively: Callable[[], Any] = functools.partial(multiply, *operands, out=out)

    def widened() -> None:
        wide = [each.float() for each in operands]
        out.copy_(multiply(*wide, out=wide[0]))

    def by_halves() -> None:
        """A matrix times its own transpose is symmetric, so strips above the diagonal will do."""
        height = -(-len(out) // _STRIPS)
        for top in range(0, len(out), height):
            rows, below = slice(top, top + height), slice(top + height, None)
            multiply(out[rows, top:], first[rows], second[:, top:], out=out[rows, top:])
            out[below, rows] = out[rows, below].T

    if not out.is_cpu:
        return natively
    terms = out.numel() * first.shape[-1]
    if out.itemsize == 2 and terms > _TINY and (terms <= _SMALL or not _is_native(product.dtype)):
        return widened
    symmetric = matrices.left is matrices.right and sum(product.across) == 1 and not addend
    return by_halves if symmetric and out.ndim == 2 and terms >= _LARGE else natively


@functools.cache
def _is_native(dtype: str) -> bool:
    """Whether the processor multiplies in it. If not, float32 is many times faster."""
    names = ("avx512_bf16", "amx_bf16", "bf16") if dtype == "bfloat16" else ("amx_fp16",)
    if hasattr(torch.cpu, "get_capabilities"):
        return any(map(torch.cpu.get_capabilities().get, names))
    return any(getattr(torch.cpu, f"_is_{name}_supported", bool)() for name in names)  # in 2.10
