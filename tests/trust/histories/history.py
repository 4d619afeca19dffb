"""What the long, mixed histories have in common: things that may happen between any two calls.

To find reads of freed memory, run the slow ones with that memory poisoned:

    MALLOC_PERTURB_=165 PYTHONMALLOC=debug pytest -m slow -s tests/trust/histories
"""

import gc
import inspect
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import opreg

PACKAGES = ("opreg", "operators", "nd", "sym")
LENGTHS = [
    pytest.param(1, id="quick"),
    pytest.param(15, id="long", marks=pytest.mark.slow),
]


def is_ours(module):
    return module.partition(".")[0] in PACKAGES


def evict():
    """Empties every cache that has a bound, as enough other work would."""
    for module in [each for name, each in sys.modules.items() if is_ours(name)]:
        for value in list(vars(module).values()):
            if isinstance(value, opreg.Op):
                value.plans.clear()
            elif hasattr(type(value), "cache_clear") and value.cache_info().maxsize:
                value.cache_clear()
            elif inspect.isfunction(value) and hasattr(value, "cache"):
                value.cache.clear()
    for name in opreg.list_ops():
        opreg.get_op(name).plans.clear()


def scribble():
    """Zeroes freed memory, that of NumPy's own pool of small blocks too."""
    sizes = [*range(8, 1024, 8), *(int(1024 * 1.1**n) for n in range(60))]
    return [np.full(size, 0, np.uint8) for size in sizes for _ in range(7)]


def interrupted(action, moment):
    """Presses Ctrl-C at that one of opreg's calls and returns. False if the action ended first."""

    def count(frame, event, _):
        nonlocal moment
        code = frame.f_code
        # Python looks for signals at these, but drops an exception from a finaliser.
        finaliser = code.co_flags & inspect.CO_GENERATOR or code.co_name == "__del__"
        looks = event == "c_return" or (event == "call" and not finaliser)
        if looks and is_ours(frame.f_globals.get("__name__", "")):
            moment -= 1
            if moment == -1:
                signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sys.setprofile(count)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, handler)
    assert moment >= 0, "Ctrl-C was lost"
    return False


def assert_close(found, expected, tolerance):
    """To that share of the largest value. NaN is close to nothing."""
    found, expected = (np.asarray(each, np.float64) for each in (found, expected))
    assert found.shape == expected.shape
    error = np.abs(found - expected).max(initial=0) / np.abs(expected).max(initial=1)
    assert error <= tolerance, f"off by {error:.2g} of the largest value"


class History(RuleBasedStateMachine):
    """Hypothesis chooses the rules, and the seed of a generator that gives them their details."""

    steps = 0

    def __init__(self):
        super().__init__()
        self._folder, self._threads = tempfile.TemporaryDirectory(), opreg.get_num_threads()
        self.folder = Path(self._folder.name)

    @initialize(seed=st.integers(0, 2**32))
    def start(self, seed):
        self.random = np.random.default_rng(seed)
        self.begin()

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def chance(self, share):
        return self.random.random() < share

    def interrupted(self, action):
        return interrupted(action, self.random.integers(self.pick([30, 150, 600, 2500])))

    def teardown(self):
        opreg.set_num_threads(self._threads)
        self._folder.cleanup()

    @invariant()
    def count(self):
        type(self).steps += 1

    @rule(collect=st.booleans(), threads=st.integers(1, 3))
    def do_other_work(self, collect, threads):
        opreg.set_num_threads(threads)
        evict()
        if collect:
            gc.collect()
        self._scribbled = scribble()

    @classmethod
    def check(cls, histories, length, *arguments):
        options = settings(
            max_examples=histories * length,
            stateful_step_count=40 if length == 1 else 120,
            deadline=None,
            database=None,
            phases=[Phase.generate],  # Caches outlive a history, so a shorter one need not fail.
            suppress_health_check=list(HealthCheck),
            report_multiple_bugs=False,
        )
        cls.steps = 0
        gc.freeze()  # Or each collection would walk all of PyTorch.
        try:
            run_state_machine_as_test(
                seed(str((length, arguments)))(lambda: cls(*arguments)), settings=options
            )
        finally:
            gc.unfreeze()
        print(f"{cls.__name__}: {cls.steps} steps")
