"""For calls that write several arrays, any of which may lie in the memory of another."""

from collections.abc import Collection, Mapping, Sequence

from opreg.core.errors import OpregValueError
from opreg.storage import Storage, converted, overlapping


def _have_own_memory(storages: Collection[Storage]) -> bool:
    """The usual case, which takes no look at addresses."""
    owners = {storage.owner for storage in storages}
    return len(owners) == len(storages) and None not in owners


def read_first(sources: Sequence[Storage], targets: Sequence[Storage]) -> list[Storage]:
    """The sources, with a copy in place of each that a write to a target could change."""
    if _have_own_memory([*sources, *targets]):
        return list(sources)
    others, written = overlapping([*sources, *targets]), set(targets)
    return [
        source
        if written.isdisjoint([source, *others.get(source, ())])
        else converted(source, source.spec)
        for source in sources
    ]


def clashes(arrays: Mapping[str, Storage]) -> list[tuple[str, str]]:
    """Pairs of names whose arrays share memory. Each such name is in one pair at least."""
    if _have_own_memory(arrays.values()):
        return []
    first: dict[Storage, str] = {}
    pairs = [(first[s], name) for name, s in arrays.items() if first.setdefault(s, name) != name]
    return pairs + [
        (first[s], first[t]) for s, others in overlapping(first).items() for t in others
    ]


def check_gradients_apart(gradients: Mapping[str, Storage], requests: Mapping[str, str]) -> None:
    """Tied weights may add to one gradient, but a write would lose the other's part."""
    for first, second in clashes(gradients):
        if "write" in (requests[first], requests[second]):
            raise OpregValueError(
                f"the gradients of {first} and {second} share memory; "
                "give each its own, or use grad_req='add' for both"
            )
