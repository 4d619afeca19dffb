"""Parameters that are split among processes, of which each updates its own shard."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

from nd.update.method import Setup
from opreg.core.errors import OpregValueError
from opreg.core.inference import Shape
from opreg.core.params import Params
from opreg.core.record import Op
from opreg.rules.layouts import Layout
from opreg.rules.update_rule import WEIGHT
from opreg.rules.update_runners import DenseUpdate
from opreg.runtime import totals
from opreg.runtime.compute import Step
from opreg.runtime.dispatch import Plan, plan_for
from opreg.runtime.totals import Part
from opreg.storage import Storage, empty


class Shard(totals.Shard, Protocol):
    """How a parameter, or one of its states, is split."""

    @property
    def axes(self) -> frozenset[int]:
        """Along which. With none, every process has the whole."""

    @property
    def number(self) -> int:
        """Tells this shard from the others. Replicas of it have the same."""

    def of_state(self, shape_for: Callable[[Shape], Shape]) -> Self:
        """How a state is split, whose shape follows from the parameter's."""

    def spread(self, local: Any) -> Any:
        """What users see of an array of which this is our shard."""

    def fitted(self, array: Any) -> Any:
        """The array itself if it is split in this way, and otherwise a copy that is."""

    def gather(self, local: Storage) -> Storage:
        """A copy of the whole, for which all processes must ask."""

    def scatter(self, whole: Storage, local: Storage) -> None:
        """Writes our shard of the whole."""


class Team(totals.Peers, Protocol):
    """Processes that have a share each of some tables, and copies of the other parameters."""

    def is_copy(self, param: object) -> bool:
        """Whether another process stands for it in the global sums."""

    def all_ready(self) -> bool:
        """Called once nothing but a step's kernels is left. Tells whether all have come so far."""

    def raise_failure(self) -> None:
        """Raises what kept another process from that, if anything did."""


def with_whole_blocks(setup: Setup, shard: Shard | None) -> Setup:
    """8-bit codes share their scales along rows. Where shards cut those, bfloat16 stands in."""
    if setup.handling.state_dtype != "int8" or not shard:
        return setup
    if shard.axes == {0} and len(shard.shape) > 1:
        return setup
    return setup._replace(handling=setup.handling._replace(state_dtype="bfloat16"))


def splits_of(shard: Shard | None, setup: Setup, states: Sequence[Layout]) -> dict[str, Shard]:
    """How each of a parameter's states is split."""
    stacked = setup.recipe.op.rule.stacked
    return {
        each.name: shard.of_state(functools.partial(each.shape_for, stacked=stacked))
        for each in states
        if shard
    }


class Gathered(Plan):
    """Every process updates the whole parameter, and keeps its shard of the result.

    The whole arrays last only for that, so there is one parameter's worth at a time.
    """

    def __init__(self, whole: Plan, splits: Mapping[int, Shard]) -> None:
        super().__init__(whole.call, whole.runner, whole.densified)
        self._splits = splits

    @classmethod
    def if_needed(
        cls, op: Op, params: Params, inputs: Sequence[Storage], splits: Sequence[Shard | None]
    ) -> Self | None:
        """None if the rule needs no more of the other shards than their sums and maxima."""
        cut = {at: each for at, each in enumerate(splits) if each and each.axes}
        specs = [
            x.spec.but(shape=cut[at].shape) if at in cut else x.spec for at, x in enumerate(inputs)
        ]
        whole = plan_for(op, params, specs)
        if type(runner := whole.runner) is not DenseUpdate:
            raise OpregValueError("it is sharded, so its gradient must be dense")
        cuts_rows = runner.fixed_axes and cut[WEIGHT].axes != {0}
        multiplies = any(stage.products for stage in runner.stages)
        return cls(whole, cut) if cuts_rows or multiplies else None

    def rounds(
        self, params: Params, inputs: Sequence[Storage], outputs: Sequence[Storage], part: Part
    ) -> Sequence[Step]:
        def rounds_on(wholes: dict[int, Storage]) -> Sequence[Step]:
            operands = [wholes.get(at, each) for at, each in enumerate(inputs)]
            return Plan.rounds(self, params, operands, operands[:1], part)

        def run(number: int) -> None:
            wholes = {at: split.gather(inputs[at]) for at, split in self._splits.items()}
            # Earlier rounds store nothing but the reductions that this one needs.
            for step in rounds_on(wholes)[: number + 1]:
                step()
            if number == count - 1:
                for at in self._splits.keys() & {WEIGHT, *self.mutated}:
                    self._splits[at].scatter(wholes[at], inputs[at])

        count = len(rounds_on({at: empty(self.call.inputs[at]) for at in self._splits}))
        return [functools.partial(run, number) for number in range(count)]
