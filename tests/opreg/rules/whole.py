"""Unregistered rules that use every reduction and every layout of a state."""

import numpy as np

from opreg import ColumnState, GlobalState, Rate, RowState, State, Tensor, TensorState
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


@update_rule(lazy_rows=True)
def products(weight: Tensor, grad: Tensor, state: State, *, lr: Rate) -> Tensor:
    """Each shape of a product, with arithmetic and reductions on all of them."""
    left, right = grad @ weight.T, weight.T @ grad
    left = (left + left.T) / (1 + k.norm(left)) + k.tensor_mean(abs(right))
    right = k.addmm(right, right, right.T, beta=2, alpha=-1) / (1 + k.tensor_max(abs(right)))
    state @= right * k.tensor_mean(left * left)
    across = k.where(grad.T > 0, lr, 2) * k.addmm(weight.T, state.T, left, alpha=lr)
    return weight - k.row_mean(grad) * across.T / (1 + k.norm(across))


def products_in_numpy(weight, grad, state, lr):
    left, right = grad @ weight.T, weight.T @ grad
    left = (left + left.T) / (1 + np.linalg.norm(left)) + abs(right).mean()
    right = (2 * right - right @ right.T) / (1 + abs(right).max())
    state = state @ right * (left * left).mean()
    across = np.where(grad.T > 0, lr, 2) * (weight.T + lr * state.T @ left)
    return weight - grad.mean(1, keepdims=True) * across.T / (1 + np.linalg.norm(across)), state


@update_rule(stacked=True)
def stacked_products(weight: Tensor, grad: Tensor) -> Tensor:
    return weight @ (gram := grad.T @ grad) / k.tensor_mean(gram)
