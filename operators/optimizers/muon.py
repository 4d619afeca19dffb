"""Muon (Jordan et al., 2024), as PyTorch has it."""

from typing import Annotated, Literal

from operators.optimizers.common import Eps, LearningRate, Size, WeightDecay, items
from operators.updates.formulas import moving_average
from opreg import Rate, State, Static, Tensor
from opreg.core.errors import OpregValueError
from opreg.core.inference import Shape
from opreg.core.parsers import Float, Int
from opreg.kernel import addmm, maximum, norm, sqrt
from opreg.rules.recipes import Recipe, optimizer
from opreg.rules.update import update_rule

_ABC = Annotated[tuple[float, float, float], items("three floats", *[Float(finite=True)] * 3)]
_Scaling = Literal["original", "match_rms_adamw"] | None


@update_rule()
def muon_rule(
    weight: Tensor,
    grad: Tensor,
    momentum_buffer: State,
    *,
    lr: Rate,
    wd: float,
    momentum: float,
    nesterov: bool,
    abc: _ABC,
    eps: float,
    steps: Static[int],
    like_adamw: bool,
) -> Tensor:
    momentum_buffer[...] = x = moving_average(momentum_buffer, grad, momentum)
    x = (moving_average(x, grad, momentum) if nesterov else x).astype("bfloat16")
    x = (x / maximum(norm(x), eps).astype("bfloat16")).astype("bfloat16")
    (rows, columns), (a, b, c) = weight.shape, abc
    x = x.T if rows > columns else x
    for _ in range(steps):
        gram = x @ x.T
        x = addmm(x, addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    scale = 0.2 * sqrt(maximum(rows, columns)) if like_adamw else sqrt(maximum(rows / columns, 1))
    return (1 - lr * wd) * weight - lr * scale * (x.T if rows > columns else x)


def _check(shape: Shape) -> None:
    if len(shape) != 2:
        raise OpregValueError(f"it must be a matrix, not of shape {shape}; train it with AdamW")


@optimizer("Muon")
def muon(
    lr: LearningRate = 1e-3,
    weight_decay: WeightDecay = 0.1,
    momentum: Annotated[Size, "The share of its old value that the average keeps: μ."] = 0.95,
    nesterov: Annotated[bool, "If false, X starts as m."] = True,
    ns_coefficients: Annotated[_ABC, "a, b and c."] = (3.4445, -4.775, 2.0315),
    eps: Eps = 1e-7,
    ns_steps: Annotated[int, Int(0, 99), "How often X is iterated."] = 5,
    adjust_lr_fn: Annotated[_Scaling, "With the second, s = 0.2·√max(rows, columns)."] = None,
) -> Recipe:
    """Steps along a matrix's momentum, made nearly orthogonal (Jordan et al., 2024).

        m = μ·m + (1 - μ)·g
        X = μ·m + (1 - μ)·g, and then X = X/max(‖X‖, ε)
        X = a·X + b·(X·Xᵀ)·X + c·(X·Xᵀ)²·X, ns_steps times, in bfloat16
        w = (1 - r·λ)·w - r·s·X, where s = √max(rows/columns, 1)

    It takes only matrices. Give biases, embeddings and the last layer to another optimizer.
    """
    numbers = {"lr": lr, "wd": weight_decay, "momentum": momentum, "nesterov": nesterov}
    iteration = {"abc": ns_coefficients, "eps": eps, "steps": ns_steps}
    like_adamw = adjust_lr_fn == "match_rms_adamw"
    return Recipe(muon_rule, {**numbers, **iteration, "like_adamw": like_adamw}, check=_check)
