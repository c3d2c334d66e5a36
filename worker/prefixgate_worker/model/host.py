"""This machine's CPU and memory, and how much of them the process may use, in a container too."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# For cgroup v2 and v1: the limit, the usage, and the statistic of pages that can be reclaimed.
_MEMORY_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


def free_memory_bytes() -> int:
    free = int(psutil.virtual_memory().available)
    for folder in _cgroup_folders("memory"):
        words = _words(folder / "memory.stat")
        statistics = dict(zip(words[::2], words[1::2], strict=False))
        for limit_file, usage_file, reclaimable in _MEMORY_FILES:
            match _words(folder / limit_file) + _words(folder / usage_file):
                case [limit, usage] if limit.isdigit():
                    free = min(free, int(limit) - int(usage) + int(statistics.get(reclaimable, 0)))
    return max(free, 0)


def usable_cores() -> int:
    """Physical cores within the affinity mask and the CPU quota.

    A step waits for its slowest thread, so one that is throttled or shares a core slows them all.
    """
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = min(allowed, psutil.cpu_count(logical=False) or logical)
    for folder in _cgroup_folders("cpu"):
        v1 = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        match _words(folder / "cpu.max") or v1:
            case [quota, period] if quota.isdigit():
                cores = min(cores, math.floor(int(quota) / int(period)))
    return max(cores, 1)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may set a limit."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
