"""autograd.Function."""

import pytest

import nd
from nd import autograd
from opreg import OpregError


class SumAndProduct(autograd.Function):
    def forward(self, x, y):
        self.save_for_backward(x, y)
        return x + y, x * y

    def backward(self, of_sum, of_product):
        x, y = self.saved_tensors
        return of_sum + of_product * y, of_sum + of_product * x


class Reversed(autograd.Function):
    def forward(self, x):
        return x

    def backward(self, grad):
        return -grad


def variables(*values):
    arrays = [nd.array([value]) for value in values]
    for array in arrays:
        array.attach_grad()
    return arrays


def test_an_unused_output_has_a_gradient_of_zero():
    x, y = variables(2, 5)
    with autograd.record():
        _, product = SumAndProduct()(3 * x, y)
    product.backward()
    assert [float(each) for each in (product, x.grad, y.grad)] == [30, 15, 6]


def test_returning_the_input_leaves_its_other_uses_alone():
    (x,) = variables(2)
    with autograd.record():
        total = Reversed()(x) + 10 * x
    total.backward()
    assert float(x.grad) == 9


def test_misuse():
    (x,), function = variables(2), Reversed()
    with autograd.record():
        result = function(x)
        with pytest.raises(OpregError, match="has been used"):
            function(x)
    with pytest.raises(OpregError, match="create_graph"):
        autograd.grad(result, x, create_graph=True)
    function.backward = lambda grad: nd.ones(3)
    with pytest.raises(OpregError, match=r"Reversed.backward gives .*\[3\]"):
        result.backward()
