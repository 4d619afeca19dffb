"""nd.optim and the drop-in for PyTorch, while their users edit, replace, save and interrupt.

Each step is compared with two optimizers that have no history, as they have just been given copies
of the weights and states: one on the NumPy back end, and PyTorch's own where it has the class.
"""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import rule

from opreg import OpregError
from opreg.kernel.backends import cpu_backend
from tests.nd.optim.fronts import ARRAYS, DROP_IN, EVERY, TORCH, everything, params_of
from tests.trust.histories import history
from tests.trust.histories.history import assert_close

SHAPES = [(7, 5), (40, 33), (3, 4), (260, 256)]  # Threads share the last.
HANDLING = [{}, {}, {"maximize": True}, {"max_grad_norm": 0.5}, {"skip_nonfinite": True}]
ONLY_OURS = [{"state_dtype": "int8"}, {"state_dtype": "bfloat16"}, {"capturable": True}]
UNCOUNTED = ["SGD", "Muon"]  # in PyTorch
LAZY_IN_PYTORCH = ["SparseAdam", "Adagrad"]


class Optimizers(history.History):
    def begin(self):
        self.front, self.name = self.pick([ARRAYS, DROP_IN]), self.pick(list(EVERY))
        self.shapes = SHAPES[: self.pick([3, 3, 3, 4])]
        self.options = EVERY[self.name] | self.pick(HANDLING) | self.pick([{}, {}, *ONLY_OURS])
        if self.name in ("Prodigy", "AdamWScheduleFree"):
            self.options.pop("capturable", None)
        params = [self.new_param() for _ in range(self.pick([1, 3, 9]))]
        self.optimizer = getattr(self.front.optim, self.name)(params, **self.options)
        self.saved = None

    def new_param(self):
        return self.front.param(self.random.normal(size=self.pick(self.shapes)))

    def some_param(self):
        return self.pick(params_of(self.optimizer))

    def twin(self, front, **options):
        """An optimizer with these groups, on copies of the weights."""
        groups = [
            {"params": [front.param(self.front.read(param)) for param in group["params"]]}
            for group in self.optimizer.param_groups
        ]
        return getattr(front.optim, self.name)(groups, **options)

    def new_gradients(self):
        """For each parameter: values and rows, or None."""
        found, changes = [], self.chance(0.3)
        for param in params_of(self.optimizer):
            count, width = param.shape
            sparse = self.name == "SparseAdam" or (changes and self.chance(0.3))
            rows = self.random.choice(count, 2, replace=False) if sparse else None
            values = self.random.normal(size=(2 if sparse else count, width))
            found.append(None if changes and self.chance(0.2) else (values, rows))
        return found

    def give(self, front, optimizer, gradients):
        for param, gradient in zip(params_of(optimizer), gradients, strict=True):
            if gradient is None:
                param.grad = None
            else:
                front.give(param, *gradient)

    def on_numpy(self, gradients):
        with cpu_backend("numpy"):
            twin = self.twin(self.front, **self.options)
            twin.load_state_dict(self.optimizer.state_dict())
            self.give(self.front, twin, gradients)
            twin.step()
        return self.front, twin

    def in_pytorch(self, gradients):
        """Its states are set from what `state` shows, so that state_dict() is checked too."""
        twin, ours = self.twin(TORCH), self.optimizer
        for group, own in zip(twin.param_groups, ours.param_groups, strict=True):
            group.update({name: own[name] for name in group.keys() & own.keys() - {"params"}})
        for param, own in zip(params_of(twin), params_of(ours), strict=True):
            state = {name: self.tensor_of(each) for name, each in ours.state.get(own, {}).items()}
            if self.name == "SparseAdam" and state:
                state["step"] = int(state["step"])
            if state:
                twin.state[param] = state
        self.give(TORCH, twin, gradients)
        if "max_grad_norm" in self.options:
            torch.nn.utils.clip_grad_norm_(params_of(twin), self.options["max_grad_norm"])
        with torch.sparse.check_sparse_tensor_invariants():
            twin.step()
        return TORCH, twin

    def tensor_of(self, value):
        values = (
            float(value)
            if isinstance(value, int | np.integer | np.ndarray)
            else self.front.read(value)
        )
        return torch.tensor(values, dtype=torch.float32)

    def suits_pytorch(self, gradients):
        sparse = any(each and each[1] is not None for each in gradients)
        return (
            hasattr(torch.optim, self.name)
            and self.options.keys().isdisjoint({"state_dtype", "capturable"})
            and not (
                sparse and (self.name not in LAZY_IN_PYTORCH or "max_grad_norm" in self.options)
            )
        )

    @rule(times=st.integers(1, 3))
    def step(self, times):
        for _ in range(times):
            gradients = self.new_gradients()
            oracles = [self.on_numpy(gradients)]
            oracles += [self.in_pytorch(gradients)] if self.suits_pytorch(gradients) else []
            self.give(self.front, self.optimizer, gradients)
            self.optimizer.step()
            for front, twin in oracles:
                self.compare(front, twin)

    def compare(self, front, twin):
        # Muon's step is rounded to bfloat16, where a last digit of the gradient can tip a value.
        tolerance = 2e-4 if self.name == "Muon" else 1e-5
        for own, other in zip(params_of(self.optimizer), params_of(twin), strict=True):
            assert_close(self.front.read(own), front.read(other), tolerance)
            state = self.optimizer.state.get(own, {})
            for name, value in twin.state.get(other, {}).items():
                if name == "step":
                    assert float(state[name]) == float(value) or self.name in UNCOUNTED
                elif "state_dtype" not in self.options and name in state:  # Those round at random.
                    assert_close(self.front.read(state[name]), front.read(value), 1e-5)

    @rule()
    def change_options(self):
        group = self.pick(self.optimizer.param_groups)
        group["lr"] *= self.random.uniform(0.8, 1.2)
        if "weight_decay" in group and self.name not in LAZY_IN_PYTORCH:
            group["weight_decay"] = self.pick([0, 0.01, 0.1])
        self.step(1)

    @rule()
    def edit_a_state(self):
        param, how = self.some_param(), self.pick(["halve", "replace", "count", "drop", "dict"])
        state = self.optimizer.state.get(param, {})
        arrays = [name for name, each in state.items() if np.shape(each) == tuple(param.shape)]
        name = self.pick([each for each in arrays if "codes" not in each] or [None])
        if how == "halve" and name and self.name != "RMSprop":  # Its variance could turn negative.
            state[name] *= 0.5
        elif how == "replace" and name:
            state[name] = copy.deepcopy(state[name])
        elif how == "count" and "step" in state:
            state["step"] = state["step"] + 3
        elif how == "drop" and self.name != "Adagrad":  # PyTorch's makes its states only once.
            self.optimizer.state.pop(param, None)
        elif how == "dict" and state:
            self.optimizer.state[param] = dict(state)
        self.step(1)

    @rule()
    def edit_a_weight(self):
        param = self.some_param()
        if self.front is ARRAYS:
            param[1] = 0.5
        else:
            param.grad, param.data = None, self.pick([param.data * 0.9, param.data.T.clone().T])
        self.step(1)

    @rule()
    def resize(self):
        """As pruning does: a parameter gets another shape, and starts afresh."""
        group, new = self.pick(self.optimizer.param_groups), self.new_param()
        old = group["params"][0]
        self.optimizer.state.pop(old, None)
        if self.front is ARRAYS or self.chance(0.5):
            group["params"][0] = new
        else:
            old.grad, old.data = None, new.data
        self.saved = None
        self.step(1)

    @rule()
    def add_a_group(self):
        if len(self.optimizer.param_groups) < 3 and self.name != "Prodigy":
            self.optimizer.add_param_group({"params": [self.new_param()], "lr": 0.01})
            self.saved = None
        self.step(1)

    @rule()
    def save(self):
        self.saved = copy.deepcopy(self.optimizer.state_dict()), self.shown()
        if self.front is ARRAYS:
            self.optimizer.save(self.folder / "optimizer")
            self.interrupted(lambda: self.optimizer.save(self.folder / "optimizer"))

    def shown(self):
        """The states and the rates."""
        states = everything(self.front, self.optimizer)[1]
        for state in states if self.name in UNCOUNTED else ():  # Their state dicts have no count.
            state.pop("step", None)
        return states, [group["lr"] for group in self.optimizer.param_groups]

    def load(self):
        if self.front is ARRAYS and self.chance(0.5):
            return self.optimizer.load(self.folder / "optimizer")
        return self.optimizer.load_state_dict(self.saved[0])

    @rule()
    def go_back(self):
        """A load that is cut short leaves the old states or the new ones, or refuses to step."""
        if not self.saved:
            return
        before = self.shown()
        if self.interrupted(self.load) and self.shown() not in (before, self.saved[1]):
            with pytest.raises(OpregError, match="failed halfway"):
                self.optimizer.step()
        self.load()
        assert self.shown() == self.saved[1]
        self.step(1)

    @rule()
    def copy_all(self):
        how = self.pick([copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
        self.optimizer.zero_grad()
        before, self.optimizer = self.shown(), how(self.optimizer)
        assert self.shown() == before
        self.step(1)

    @rule()
    def interrupt(self):
        self.give(self.front, self.optimizer, self.new_gradients())
        self.interrupted(self.optimizer.step)
        self.step(1)


@pytest.mark.parametrize("length", history.LENGTHS)
def test_histories(length):
    Optimizers.check(8, length)
