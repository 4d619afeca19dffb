"""Optax, with the whole step jitted and its buffers donated."""

import jax
import numpy as np

from benchmarks.contenders.inputs import RATE, normal


def dense(optax, name, size, options):
    transform = getattr(optax, name)(RATE, **options)
    weight, grad = jax.device_put(normal(0, size)), jax.device_put(normal(1, size))
    state = transform.init(weight)

    def advance(weight, state, grad):
        change, state = transform.update(grad, state, weight)
        return weight + change, state

    compiled = jax.jit(advance, donate_argnums=(0, 1))

    def step():
        nonlocal weight, state
        weight, state = compiled(weight, state, grad)
        weight.block_until_ready()

    return step, lambda: np.array(weight)
