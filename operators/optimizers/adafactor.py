"""Adafactor (Shazeer and Stern, 2018), as PyTorch has it."""

from typing import Annotated

import numpy as np

from operators.optimizers.common import SIZE, LearningRate, WeightDecay, items
from operators.updates.formulas import moving_average
from opreg import ColumnState, Rate, RowState, State, StepCount, Tensor
from opreg.core.inference import Shape
from opreg.core.parsers import Float, Optional
from opreg.kernel import column_mean, maximum, minimum, row_mean, sqrt, tensor_mean
from opreg.rules.recipes import Recipe, optimizer
from opreg.rules.update import update_rule

_EPS = items("a float >= 0 or None, and a float >= 0", Optional(SIZE), SIZE)
_EPS_DOC = "ε₁ and ε₂. None stands for the machine epsilon of float32, or of a float64 weight."


@update_rule(stacked=True)
def adafactor_rule(
    weight: Tensor,
    grad: Tensor,
    row_var: RowState | None,
    col_var: ColumnState | None,
    variance: State | None,
    *,
    lr: Rate,
    t: StepCount,
    beta2_decay: float,
    eps1: float | None,
    eps2: float,
    d: float,
    wd: float,
) -> Tensor:
    eps1 = float(np.finfo(weight.dtype).eps) if eps1 is None else eps1
    kept, squares = 1 - t**beta2_decay, grad * grad
    if variance is not None:
        variance[...] = estimate = moving_average(variance, squares, kept)
    elif row_var is not None and col_var is not None:
        row_var[...] = moving_average(row_var, row_mean(squares), kept)
        col_var[...] = moving_average(col_var, column_mean(squares), kept)
        estimate = row_var * col_var / maximum(column_mean(row_var), eps1)
    update = grad / sqrt(maximum(estimate, eps1 * eps1))
    rate = minimum(lr, t**-0.5) * maximum(_rms(weight), eps2)
    return (1 - lr * wd) * weight - rate / maximum(_rms(update) / d, 1) * update


def _rms(x: Tensor) -> Tensor:
    return sqrt(tensor_mean(x * x))


def _states(shape: Shape) -> list[str]:
    return ["row_var", "col_var"] if len(shape) > 1 else ["variance"]


@optimizer("Adafactor")
def adafactor(
    lr: LearningRate = 1e-2,
    beta2_decay: Annotated[float, Float(high=0), "The power p, in β = 1 - tᵖ."] = -0.8,
    eps: Annotated[tuple[float | None, float], _EPS, _EPS_DOC] = (None, 1e-3),
    d: Annotated[float, Float(1), "Limits the root mean square of u."] = 1.0,
    weight_decay: WeightDecay = 0.0,
) -> Recipe:
    """Keeps a matrix's squared gradients as a row and a column (Shazeer and Stern, 2018).

        R = β·R + (1 - β)·(the mean of g² along each row)
        C = β·C + (1 - β)·(the mean of g² down each column)
        v = R·C/max(mean(R), ε₁); but for a vector, v = β·v + (1 - β)·g²
        u = g/max(√v, ε₁)
        w = (1 - r·λ)·w - min(r, 1/√t)·max(rms(w), ε₂)·u/max(rms(u)/d, 1)

    With more than two axes, each matrix in the last two has its own R and C.
    """
    numbers = {"lr": lr, "beta2_decay": beta2_decay, "d": d, "wd": weight_decay}
    return Recipe(adafactor_rule, {**numbers, "eps1": eps[0], "eps2": eps[1]}, optional=_states)
