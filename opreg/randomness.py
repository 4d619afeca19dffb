"""The stream of random numbers of each device."""

import threading
from typing import Any

import numpy as np

from opreg.context import Context, activated, array_module

_generators: dict[Context, Any] = {}
_seeds: dict[Context | None, int] = {}  # Under None is the seed of every other device.
_lock = threading.Lock()


def generator(ctx: Context) -> Any:
    """NumPy's or CuPy's Generator for ctx. Ask for it at each use, since seeding replaces it."""
    with _lock:
        if ctx not in _generators:
            device = (ctx.device_type == "gpu", ctx.device_id)
            sequence = np.random.SeedSequence(_seeds.get(ctx, _seeds.get(None)), spawn_key=device)
            with activated(ctx):
                state = int(sequence.generate_state(1, np.uint64)[0])
                _generators[ctx] = array_module(ctx).random.default_rng(state)
        return _generators[ctx]


def reseed(seed: int, ctx: Context | None = None) -> None:
    """Restarts the stream of ctx, or of every device. One seed gives each device its own."""
    with _lock:
        if ctx is None:
            _seeds.clear()
            _generators.clear()
        else:
            _generators.pop(ctx, None)
        _seeds[ctx] = seed
