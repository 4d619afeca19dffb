"""Fuzzes one reader with atheris, under a memory cap.

    python -m tests.fuzz.run TARGET [libFuzzer's options, such as -max_total_time=600]

An input that breaks the reader is left in the current folder as crash-*, oom-* or timeout-*.
"""

import contextlib
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

OPTIONS = ["-rss_limit_mb=1024", "-malloc_limit_mb=256", "-timeout=20", "-print_final_stats=1"]


def main():
    with atheris.instrument_imports(include=["opreg", "operators", "nd", "sym"]):
        import opreg
        from tests.fuzz.targets import TARGETS

        opreg.list_ops()
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"name one of the targets: {', '.join(TARGETS)}")
    read, seeds = TARGETS[sys.argv[1]]

    def try_one(data):
        with contextlib.suppress(opreg.OpregError):
            read(data)

    warnings.simplefilter("ignore", opreg.OpregWarning)
    corpus = Path(
        tempfile.gettempdir(), f"opreg-fuzz-{sys.argv[1]}"
    )  # A later run goes on from it.
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    atheris.Setup([sys.argv[0], *OPTIONS, *sys.argv[2:], str(corpus)], try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
