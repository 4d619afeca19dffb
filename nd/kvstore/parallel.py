"""Makes an optimizer data-parallel."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from nd.distributed.sums import add_up, check_alike, described
from nd.distributed.vote import vote
from nd.distributed.world import progress
from nd.kvstore.ballots import LocalMomenta, steps_taken
from nd.kvstore.store import KVStore, create, take_from_rank_0, world_of
from nd.ndarray import NDArray, storage_of
from nd.optim import Optimizer
from nd.optim.optimizer import scheduled
from nd.update.parameters import label_of
from opreg.core.errors import OpregRuntimeError, OpregTypeError, OpregValueError
from opreg.core.parsers import Choice, parsed

_OPTIMIZERS_FIELDS = ("param_groups", "state", "defaults", "skipped_steps")


class DataParallel:
    """Wraps an optimizer, so that its step first combines the gradients of all ranks, in place.

    Parameters start as rank 0's. Other attributes are those of the optimizer.

    Args:
        optimizer: One of `nd.optim`.
        kvstore: The store that joins the ranks. By default MPI is used only under a launcher.
        by: "mean" averages the gradients, and "vote" replaces them by the majority's signs. In a
            vote with Signum, each rank keeps a momentum of its own, and votes with that.

    Example:
        >>> weight = nd.zeros(2)
        >>> optimizer = mx.kv.DataParallel(nd.optim.SGD([weight], lr=0.5), by="vote")
        >>> weight.grad = nd.array([1000, -0.001])
        >>> optimizer.step()
        >>> weight
        [-0.5  0.5]
        <NDArray 2 float32 @cpu(0)>
    """

    def __init__(
        self, optimizer: Optimizer, kvstore: KVStore | None = None, *, by: str = "mean"
    ) -> None:
        kvstore = create("auto") if kvstore is None else kvstore
        self.optimizer, self._store, self._world = optimizer, kvstore, world_of(kvstore)
        self.rank, self.num_workers = kvstore.rank, kvstore.num_workers
        with self._world.agreed("DataParallel") as facts:
            self._votes = parsed("by", Choice("mean", "vote"), by) == "vote"
            facts += [f"the {by}", check_optimizer(optimizer), *options_of(optimizer)]
        split = optimizer._method.read(optimizer.param_groups[0]).recipe.vote
        self._momenta = LocalMomenta(optimizer) if self._votes and split else None
        self._take_from_rank_0(0)

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or name.startswith("_"):
            raise AttributeError(name)
        if self._momenta and name in ("state_dict", "save"):
            return _refuse_saving
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _OPTIMIZERS_FIELDS:
            setattr(self.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Adds a group to the optimizer, with the values that its parameters have on rank 0."""
        with self._world.guard:
            with self._world.agreed("add_param_group"):
                self.optimizer.add_param_group(param_group)
            self._take_from_rank_0(len(self.optimizer.param_groups) - 1)

    def _take_from_rank_0(self, first_group: int) -> None:
        params = {label: param for label, param, _ in self._members(first_group)}
        take_from_rank_0(self._store, "DataParallel", params)

    def _members(self, first_group: int = 0) -> Iterator[tuple[str, NDArray, dict[str, Any]]]:
        for number, group in list(enumerate(self.optimizer.param_groups))[first_group:]:
            for at, param in enumerate(group["params"]):
                yield label_of(group, number, at), param, group

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step on all ranks. Returns what closure does on this one, called first."""
        loss = None if closure is None else closure()
        with self._world.guard:
            if self._votes:
                self._step_by_vote()
                return loss
            if self.num_workers > 1:
                gradients = [storage_of(grad) for _, grad, _ in self._agreed_gradients()]
                add_up(self._world, gradients, mean=True)
            self.optimizer.step()
        return loss

    def _agreed_gradients(self) -> list[tuple[NDArray, NDArray, dict[str, Any]]]:
        """Each parameter that has a gradient, with that gradient and its group."""
        active = []
        with self._world.agreed("DataParallel.step") as facts:
            if self._votes:
                refuse_norms(self.optimizer, "a vote keeps only signs")
            facts += [progress_of(self.optimizer), *options_of(self.optimizer)]
            for label, param, group in self._members():
                if (grad := param.grad) is not None:
                    check_alike(label, storage_of(param).spec, storage_of(grad).spec)
                    facts.append(described(f"the gradient of {label}", storage_of(grad)))
                    if self._momenta and steps_taken(self.optimizer, param):
                        self._momenta.momentum_of(param)  # If it is missing, all ranks must know.
                    active.append((param, grad, group))
        return active

    def _step_by_vote(self) -> None:
        active, optimizer = self._agreed_gradients(), self.optimizer
        keepers = [self._momenta.cast(*member) for member in active] if self._momenta else []
        rounds = [steps_taken(optimizer, param) for param, _, _ in active]
        vote(self._world, [storage_of(grad) for _, grad, _ in active], rounds)
        optimizer._voted = True
        try:
            optimizer.step()
        finally:
            optimizer._voted = False
        for keep in keepers:
            keep()


def _refuse_saving(*args: object, **keywords: object) -> NoReturn:
    raise OpregRuntimeError(
        "under a vote each rank has momenta of its own, which the optimizer's state lacks; "
        "save with mx.kv.save_checkpoint"
    )


def progress_of(optimizer: Optimizer) -> str:
    params = (param for group in optimizer.param_groups for param in group["params"])
    return progress(sum(steps_taken(optimizer, param) for param in params))


def check_optimizer(optimizer: Any) -> str:
    """The kind of an nd.optim optimizer, on which the ranks must agree."""
    if not isinstance(optimizer, Optimizer):
        raise OpregTypeError(f"expected an optimizer of nd.optim, not {type(optimizer).__name__}")
    return type(optimizer).__name__


def options_of(optimizer: Optimizer, *, sharded: bool = False) -> Iterator[str]:
    """Ranks that differ in these would drift apart. Only copies must round alike."""
    for number, group in enumerate(optimizer.param_groups):
        options = optimizer._method.parse(group | scheduled(group))
        if sharded or not options["stochastic_rounding"]:
            del options["seed"]
        yield from (f"{name}={value!r} in group {number}" for name, value in options.items())


def refuse_norms(optimizer: Optimizer, reason: str) -> None:
    for group in optimizer.param_groups:
        if group.get("max_grad_norm") is not None or group.get("skip_nonfinite"):
            raise OpregValueError(f"max_grad_norm and skip_nonfinite cannot apply, as {reason}")
