"""How many threads this process should use, unless it is told."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def default_threads(root: Path = Path("/")) -> int:
    """The usable cores, or fewer by OMP_NUM_THREADS or, without that, by a container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    # OpenMP takes a list, whose first count is for the outermost level, and ignores nonsense.
    asked = _count(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0])
    return min([cores, *([asked] if asked else _quotas(root))])


def _quotas(root: Path) -> Iterator[int]:
    """In cores, rounded up. Each control group above this process's may have one too.

    A container sees its own group at the top of the mount, whatever path /proc gives for it.
    """
    for line in _text(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 has a mount for each set of controllers, and version 2 names none.
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        mount, own = root / "sys/fs/cgroup" / ("cpu" * bool(controllers)), PurePosixPath(group[1:])
        for folder in (own, *own.parents):
            fields = [_count(f) for name in names for f in _text(mount / folder / name).split()]
            if len(fields) == 2 and all(fields):
                yield math.ceil(fields[0] / fields[1])


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _count(text: str) -> int:
    """0 for whatever sets no limit, such as "max" and -1."""
    return int(text) if text.strip().isdecimal() else 0
