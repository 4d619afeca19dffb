"""A quick, seeded run of the fuzzers' targets, without atheris."""

import random
import re

import pytest

import opreg
from tests.fuzz.targets import TARGETS
from tests.needs import needs_table_files

AWKWARD = [b"", b"0", b"-1", b"9" * 18, b"1e999", b"nan", b"None", b"()", b"[[]]", b"\xff" * 4]


def mutated(rng, data):
    """Changes one byte, or swaps one word or run of zeros for an awkward value."""
    if rng.random() < 0.5:
        start, end = rng.choice([word.span() for word in re.finditer(rb"[\w.\0]+", data)])
        return data[:start] + rng.choice(AWKWARD) + data[end:]
    at = rng.randrange(len(data))
    return data[:at] + bytes([rng.choice([0, 1, 255, rng.randrange(256)])]) + data[at + 1 :]


@pytest.mark.filterwarnings("ignore::opreg.OpregWarning")
@pytest.mark.parametrize("target", TARGETS)
def test_only_our_errors_come_out(target):
    if target in ("table_files", "sharded"):
        needs_table_files()
    read, make_seeds = TARGETS[target]
    rng, seeds, refused = random.Random(0), make_seeds(), 0
    trains = target.startswith(("table", "sharded", "optimizer"))
    rounds = 60 if trains else 500
    for seed in seeds[:8]:  # Were it refused as it is, its mutations would try nothing.
        read(seed)
    for _ in range(rounds):
        data = mutated(rng, rng.choice(seeds))
        try:
            read(data)
        except opreg.OpregError:
            refused += 1
        except Exception as error:
            error.add_note(f"the input: {data!r}")
            raise
    assert 0 < refused < rounds
