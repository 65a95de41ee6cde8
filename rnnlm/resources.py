"""How much of the machine this job was given: its memory and its cores."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIPS, CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit_bytes() -> int:
    """The machine's memory, or the lowest limit of a control group that holds this process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group, version in _control_groups("memory"):
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(
                int((group / ("memory.max" if version == 2 else "memory.limit_in_bytes")).read_text())
            )
    return min(limits)


def core_limit() -> int:
    """The cores that this process may run on, or fewer under a control group's quota."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group, version in _control_groups("cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (group / name).read_text().split())
            if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def _control_groups(controller: str) -> Iterator[tuple[Path, int]]:
    """The directory and version of this process's group, and of each group above it."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            yield CONTROL_GROUPS / controllers / level, 1 if controllers else 2
