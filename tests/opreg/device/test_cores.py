"""The default thread count."""

import os

import pytest

from opreg.device.cores import default_threads
from tests.trust.processes import output_of

V1 = "5:memory:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n"


@pytest.mark.parametrize(
    ("groups", "files", "asked", "count"),
    [
        ("", {}, "", 16),
        ("", {}, "3,2", 3),
        ("", {}, "64", 16),
        ("", {}, "many", 16),
        ("", {}, "0", 16),
        ("0::/\n", {"cpu.max": "max 100000\n"}, "", 16),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, "", 3),
        ("0::/\n", {"cpu.max": "1000 100000\n"}, "", 1),
        ("0::/\n", {"cpu.max": "100000 100000\n"}, "4", 4),
        ("0::/a/b\n", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, "", 2),
        (V1, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "50000"}, "", 4),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "", 16),
    ],
)
def test_quotas_and_the_environment_limit_the_threads(
    groups, files, asked, count, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert default_threads(tmp_path) == count


def test_a_new_process_starts_with_that_count():
    code = """
        import subprocess, sys
        subprocess.run([sys.executable, "-c", "import opreg; print(opreg.get_num_threads())"])
    """
    assert output_of(code, OMP_NUM_THREADS="1") == ["1"]
