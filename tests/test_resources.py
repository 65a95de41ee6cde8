"""Limits from control groups, on a made-up /sys/fs/cgroup."""

import os

import pytest

from rnnlm import resources

VERSION_1 = "3:cpu,cpuacct:/job/step\n4:memory:/job/step\n5:cpuset:/other\n"


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        (
            "0::/job/step\n",
            {"job/memory.max": 1000, "job/step/memory.max": "max"}
            | {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"},
        ),
        (
            VERSION_1,
            {"memory/job/memory.limit_in_bytes": 2**62, "memory/job/step/memory.limit_in_bytes": 1000}
            | {"cpu,cpuacct/job/cpu.cfs_quota_us": 300, "cpu,cpuacct/job/cpu.cfs_period_us": 100}
            | {"cpu,cpuacct/job/step/cpu.cfs_quota_us": -1, "cpu,cpuacct/job/step/cpu.cfs_period_us": 100},
        ),
        ("0::/as/the/host/names/it\n", {"memory.max": 1000, "cpu.max": "300 100"}),
    ],
    ids=["version 2", "version 1", "container"],
)
def test_the_tightest_group_sets_the_limit(memberships, files, tmp_path, monkeypatch):
    for name, content in (files | {"memberships": memberships.strip()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(resources, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(resources, "CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert (resources.memory_limit_bytes(), resources.core_limit()) == (1000, 3)
