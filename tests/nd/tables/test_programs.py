"""Seeded random programs of ordinary training habits, against torch.nn with torch.optim."""

import copy
import io
import pickle
import random

import pytest
import torch
from torch.optim import swa_utils

from tests.nd.tables.pairs import OURS, THEIRS, distance, matrix

ROWS, WIDTH = 40, 5
DENSE = [
    ("AdamW", {"weight_decay": 0.1}),
    ("AdamW", {"amsgrad": True, "maximize": True, "lr": 0.01}),
    ("Adam", {"betas": (0.8, 0.99)}),
    ("Adam", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"weight_decay": 0.1}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "lr": 0.01}),
    ("Adagrad", {"lr_decay": 0.1}),
    ("Adadelta", {}),
]
LAZY = [("SparseAdam", {}), ("Adagrad", {}), ("SGD", {"momentum": 0.9})]


class Program:
    def __init__(self, side, seed, sparse):
        self.side, self.sparse, self.random = side, sparse, random.Random(seed)
        self.name, self.options = (LAZY if sparse else DENSE)[seed % len(LAZY if sparse else DENSE)]
        mode = self.random.choice(["sum", "mean"] if sparse else ["sum", "mean", "max"])
        own = {"sparse": sparse, "padding_idx": self.random.choice([None, 2]), "freeze": False}
        own["max_norm"] = self.random.choice([None, None, 2.0])
        self.model = torch.nn.ModuleList(
            [
                side[0].Embedding.from_pretrained(matrix(0, ROWS, WIDTH), **own),
                side[0].EmbeddingBag.from_pretrained(matrix(1, ROWS, WIDTH), mode=mode, **own),
            ]
        )
        self.optimizer, self.seen = self.optimizer_from(side[1]), []
        self.kept, self.average = [], None

    def optimizer_from(self, library):
        return getattr(library, self.name)(self.model.parameters(), **{"lr": 0.05} | self.options)

    def ids(self, *shape):
        count = torch.Size(shape).numel()
        return torch.tensor([int(ROWS ** self.random.random()) for _ in range(count)]).view(shape)

    def loss(self):
        return (self.model[0](self.ids(3)) * self.model[1](self.ids(3, 2)) - 1).square().mean()

    def see(self, *tensors):
        self.seen += [each.detach().to_dense().clone() for each in tensors]

    def step(self, loss=None, between=lambda: None):
        self.random.choice([self.model, self.optimizer]).zero_grad(self.random.random() < 0.8)
        loss = self.loss() if loss is None else loss
        loss.backward()
        between()
        self.optimizer.step()
        self.see(loss)

    def accumulate(self):
        self.step(
            between=lambda: [self.loss().backward() for _ in range(self.random.randrange(14))]
        )

    def look_up_twice(self):
        if self.model[0].max_norm is None:
            self.step(self.loss() + self.loss() + self.model[0](self.ids(2, 2)).sum() / 9)

    def use_one_table(self):
        self.step(self.model[0](self.ids(2)).square().mean())

    def step_twice(self):
        self.step(between=self.optimizer.step)

    def evaluate(self):
        with self.random.choice([torch.no_grad, torch.inference_mode])():
            self.see(self.loss())

    def change_options(self):
        group = self.optimizer.param_groups[0]
        for key in ("lr", "weight_decay", "momentum"):
            if group.get(key):
                group[key] *= self.random.uniform(0.7, 1.05)
        if "betas" in group:
            group["betas"] = self.random.uniform(0.5, 0.95), self.random.choice([0.99, 0.999])

    def scale_loss(self):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        self.optimizer.zero_grad()
        scaler.scale(self.loss() * self.random.choice([1, 1, torch.inf])).backward()
        scaler.step(self.optimizer)
        self.optimizer.zero_grad()

    def freeze(self):
        self.model.zero_grad()
        self.model[0].requires_grad_(False)
        self.step()
        self.model[0].requires_grad_(True)

    def read(self):
        weight = self.random.choice(self.model).weight
        with torch.inference_mode(self.random.random() < 0.3):
            self.see(self.random.choice(READS)(weight))

    def write(self):
        with torch.no_grad():
            self.model[0].weight[self.ids(2)] = 0.5
        self.model[1].weight.data.mul_(0.9)

    def replace_data(self):
        self.model[0].weight.data = matrix(self.random.randrange(9), ROWS, WIDTH)

    def keep_views(self):
        self.see(*map(torch.as_tensor, self.kept))
        weight, state = self.model[0].weight, self.model.state_dict()
        choices = [[], [*state.values()], [weight.data[3:9].T], [weight.detach().numpy()]]
        self.kept = self.random.choice(choices)

    def read_states(self):
        for param in self.model.parameters():
            state = self.optimizer.state.get(param, {})
            if param.grad is not None:
                self.see(*(state[key] for key in sorted(state) if key != "step"))

    def average_weights(self):
        self.average = self.average or swa_utils.AveragedModel(self.model)
        self.average.update_parameters(self.model)
        self.see(*self.average.parameters())

    def copy_all(self):
        how = self.random.choice([copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
        self.model.zero_grad()
        self.model, self.optimizer = how((self.model, self.optimizer))

    def convert(self):
        self.step(between=lambda: self.model.to(torch.float32).to(torch.float64))

    def resume(self):
        """Half the time, it goes on under torch.optim."""
        file = io.BytesIO()
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], file)
        self.step()
        weights, states = torch.load(io.BytesIO(file.getvalue()))
        self.model.load_state_dict(weights)
        self.optimizer = self.optimizer_from(self.random.choice([self.side[1], torch.optim]))
        self.optimizer.load_state_dict(states)

    def clip(self):
        params, utils = list(self.model.parameters()), torch.nn.utils
        order, foreach = self.random.choice([2, 1, "inf"]), self.random.choice([None, True])
        self.step(
            between=lambda: self.see(utils.clip_grad_norm_(params, 0.1, order, False, foreach))
        )
        self.step(between=lambda: utils.clip_grad_value_(params, 0.05))

    def clip_in_the_step(self):
        group, clip = self.optimizer.param_groups[0], torch.nn.utils.clip_grad_norm_
        if type(self.optimizer) is getattr(OURS[1], self.name):
            group["max_grad_norm"] = 0.1
            self.step()
            group["max_grad_norm"] = None
        else:
            self.step(between=lambda: clip(self.model.parameters(), 0.1))

    def compile(self):
        whole = self.model
        if self.side is OURS:
            self.model = torch.nn.ModuleList(torch.compile(each, backend="eager") for each in whole)
        self.step()
        self.model = whole

    def tie(self):
        if self.model[0].max_norm is None:
            self.step((self.model[0](self.ids(3)) @ self.model[0].weight.T).logsumexp(1).mean())

    def read_gradient(self):
        self.step(between=lambda: self.see(self.model[1].weight.grad))


READS = [
    lambda w: w.data,
    lambda w: w[5:],
    lambda w: w @ w.T,
    lambda w: torch.cat([w, w]),
    lambda w: torch.tensor(w.tolist()),
    lambda w: torch.asarray(w, copy=True, requires_grad=False),
    lambda w: torch.from_dlpack(w.detach()),
    lambda w: torch.nn.Parameter(w),
    lambda w: torch.nn.functional.embedding(torch.arange(ROWS), w),
]
HABITS = [
    *(Program.accumulate, Program.look_up_twice, Program.use_one_table, Program.step_twice),
    *(Program.evaluate, Program.change_options, Program.scale_loss, Program.freeze, Program.read),
    *(Program.write, Program.replace_data, Program.keep_views, Program.average_weights),
    *(Program.copy_all, Program.resume, Program.read_gradient, Program.read_states),
    Program.compile,
]
# PyTorch refuses some of these, if sparse.
DENSE_HABITS = [Program.clip, Program.clip_in_the_step, Program.tie, Program.convert]


def check_program(seed, sparse):
    seen = []
    for side in (OURS, THEIRS):
        program = Program(side, seed, sparse)
        habits = HABITS if sparse else HABITS + DENSE_HABITS
        for habit in program.random.choices(habits, k=14):
            for _ in range(program.random.randrange(1, 4)):
                program.step()
            habit(program)
        program.see(*program.model.parameters(), *map(torch.as_tensor, program.kept))
        seen.append(program.seen)
    for found, expected in zip(*seen, strict=True):
        assert distance(found, expected) < 1e-5


@pytest.mark.parametrize(("seed", "sparse"), [(n, n >= 18) for n in range(24)])
def test_random_programs(seed, sparse):
    check_program(seed, sparse)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 500))
def test_more_random_programs(seed):
    check_program(seed, sparse=seed % 4 == 0)
