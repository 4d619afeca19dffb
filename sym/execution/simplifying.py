"""Passes that remove work. None of them merges or drops an instruction with effects."""

from typing import Any

from operators.tensor.ordering import SNAPSHOT
from opreg.rules.update_rule import GRADIENT, UpdateRule
from opreg.runtime.dispatch import plan_for
from sym.execution.instructions import Instruction, Listing, Value, readers_of, replaced


def merge_repeats(listing: Listing) -> None:
    """Computes once what the graph asks for several times."""
    first: dict[Any, Instruction] = {}
    same: dict[Value, Value] = {}
    kept, results = [], set(listing.results)
    for instruction in listing.instructions:
        if same:
            instruction.inputs = replaced(instruction.inputs, same)
            instruction.waits = replaced(instruction.waits, same)
        read = map(instruction.inputs.__getitem__, instruction.plan.read)
        key = (instruction.plan, instruction.params.scalars.tobytes(), *read)
        twin = instruction if instruction.has_effects() else first.setdefault(key, instruction)
        # Users may write to one output, so two never share an array.
        if twin is instruction or not results.isdisjoint(instruction.outputs):
            kept.append(instruction)
        else:
            same.update(zip(instruction.outputs, twin.outputs, strict=True))
    listing.instructions = kept


def drop_dead(listing: Listing) -> None:
    """Drops what nothing reads, such as a value of which only the shape is needed."""
    live, kept = set(listing.results), []
    for instruction in reversed(listing.instructions):
        if instruction.has_effects() or not live.isdisjoint(instruction.outputs):
            live.update(instruction.inputs, instruction.waits)
            kept.append(instruction)
    listing.instructions = kept[::-1]


def feed_slices_to_updates(listing: Listing) -> None:
    """Lets an update sum a lookup's gradient as it goes, so that the gradient is never stored."""
    sums = [each for each in listing.instructions if each.op.name == "_sum_slices"]
    readers = readers_of(listing.instructions) if sums else {}
    for summing in sums:
        if summing.outputs[0] in listing.results:
            continue
        total, updates = summing.outputs[0], readers.get(summing.outputs[0], [])
        # Summing on the way skips a rounding, which would show in 16 bits.
        if total.spec.dtype.itemsize > 2 and all(_is_gradient(total, each) for each in updates):
            for update in updates:
                update.inputs[GRADIENT] = summing.inputs[0]
                specs = [value.spec for value in update.inputs]
                update.plan = plan_for(update.op, update.params, specs, update.plan.call.ctx)


def _is_gradient(value: Value, reader: Instruction) -> bool:
    places = [at for at, each in enumerate(reader.inputs) if each is value]
    return (
        isinstance(reader.op.rule, UpdateRule)
        and places == [GRADIENT]
        and not reader.plan.densified
    )


def compute_gradients_in_place(listing: Listing) -> None:
    """Computes a gradient straight into its array, where it would have been copied there."""
    readers = readers_of(listing.instructions)
    producers = {value: each for each in listing.instructions for value in each.outputs}
    kept = []
    for copy in listing.instructions:
        if (
            copy.op is SNAPSHOT
            and copy.request == "write"
            and copy.outputs[0].storage
            and not copy.target
        ):
            source, stored = copy.inputs[0], copy.outputs[0]
            alone = not source.storage and len(readers[source]) == 1 and source.spec is stored.spec
            if alone and producers[source].phase == copy.phase:
                source.storage = stored.storage
                continue
        kept.append(copy)
    listing.instructions = kept
