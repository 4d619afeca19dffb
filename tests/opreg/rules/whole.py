"""Unregistered rules that use every reduction and every layout of a state."""

import numpy as np

from opreg import ColumnState, GlobalState, Rate, RowState, Tensor, TensorState
from opreg import kernel as k
from opreg.rules.update import update_rule

SHAPES = [(1, 1), (7,), (5, 3), (37, 19), (300, 2, 33)]


def STATES(shape):
    return shape[:1], shape[1:] or (1,), (1,), (1,)


@update_rule(lazy_rows=True)
def everything(
    weight: Tensor,
    grad: Tensor,
    row: RowState,
    column: ColumnState,
    one: TensorState,
    shared: GlobalState,
    *,
    lr: Rate,
) -> Tensor:
    """Each reduction needs an earlier one."""
    row[...] = row / 2 + k.row_mean(grad * grad)
    column[...] = column / 2 + k.column_mean(grad * row)
    step = grad * column + k.column_sum(weight) / weight.shape[0]
    one[...] = one / 2 + k.tensor_mean(step * step)
    shared[...] = shared / 2 + k.global_sum(abs(step) * one / k.maximum(weight.size, 1))
    scale = k.norm(step * shared) + k.tensor_max(abs(weight)) + k.tensor_sum(row * row)
    return weight - lr * step * k.norm(column) / scale


def everything_in_numpy(weight, grad, row, column, one, shared, lr):
    weight, grad = weight.reshape(len(weight), -1), grad.reshape(len(grad), -1)
    row = row / 2 + (grad * grad).mean(1)
    column = column.ravel() / 2 + (grad * row[:, None]).mean(0)
    step = grad * column + weight.mean(0)
    one = one / 2 + (step * step).mean()
    shared = shared / 2 + (abs(step) * one).mean()
    scale = np.linalg.norm(step * shared) + abs(weight).max() + (row * row).sum()
    return weight - lr * step * np.linalg.norm(column) / scale, row, column, one, shared


@update_rule(stacked=True)
def stack(weight: Tensor, grad: Tensor, rows: RowState, columns: ColumnState) -> Tensor:
    """Takes the means of each matrix in a stack."""
    rows[...], columns[...] = k.row_mean(grad), k.column_mean(grad)
    return weight - rows * columns + k.column_sum(rows) + k.tensor_sum(columns)
