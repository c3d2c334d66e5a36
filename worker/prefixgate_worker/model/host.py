"""This machine's CPU and memory, and how much of them the process may use, in a container too."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from prefixgate.internal.config.errors import ConfigError

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# For cgroup v2 and v1: the files of the limit and the usage, and names in memory.stat.
_MEMORY_NAMES = [
    ("memory.max", "memory.current", "anon", "file_mapped", "active_file", "inactive_file"),
    (
        *("memory.limit_in_bytes", "memory.usage_in_bytes", "total_rss", "total_mapped_file"),
        *("total_active_file", "total_inactive_file"),
    ),
]
# An init process, a probe or a shell takes less than this, and another service takes more.
_MAX_COMPANION_BYTES = 48 << 20


class _MemoryGroup(NamedTuple):
    limit: float  # infinite if there is none
    used: int  # without the page cache that no process has mapped
    anonymous: int

    @property
    def free(self) -> float:
        return max(self.limit - self.used, 0)


def free_memory_bytes() -> int:
    """Returns what this process can still take, given the machine and its cgroups' limits."""
    return int(min([psutil.virtual_memory().available, *(each.free for each in _memory_groups())]))


def has_own_memory_limit() -> bool:
    """Returns whether this process is alone under a limit that the machine can honour.

    That holds for a worker's container. It does not hold for a container that runs all the
    services, or for a limit on all of a node's pods.
    """
    if not (groups := _memory_groups()):
        return False
    own, *outer = groups
    return (
        own.free <= psutil.virtual_memory().available
        and all(own.limit <= each.limit for each in outer)
        and own.anonymous - _own_anonymous_bytes() <= _MAX_COMPANION_BYTES
    )


def require_memory(needs: Mapping[str, int]) -> None:
    """Raises ConfigError unless `needs`, in bytes by purpose, fit in the free main memory.

    A process that passes its limit is killed, and has no chance to say why.
    """
    if (total := sum(needs.values())) <= (free := free_memory_bytes()):
        return
    parts = ", ".join(f"{size_text(size)} for {name}" for name, size in needs.items() if size)
    tightest = min(_memory_groups(), key=lambda each: each.free, default=None)
    if tightest and tightest.free <= psutil.virtual_memory().available:
        problem = (
            f"the memory limit of {size_text(tightest.limit)} is too low: "
            f"{size_text(tightest.used)} is in use"
        )
    else:
        problem = f"this machine has too little memory: {size_text(free)} is free"
    raise ConfigError(
        f"{problem}, and the worker needs {size_text(total)} more, besides its pool ({parts})"
    )


def size_text(num_bytes: float) -> str:
    if num_bytes < 1 << 30:
        return f"{num_bytes / (1 << 20):.0f} MiB"
    return f"{num_bytes / (1 << 30):.2f} GiB"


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


def _memory_groups() -> list[_MemoryGroup]:
    """Returns this process's memory cgroup, and then its ancestors."""
    groups = []
    for folder in _cgroup_folders("memory"):
        words = _words(folder / "memory.stat")
        statistics = dict(zip(words[::2], words[1::2], strict=False))
        for limit_file, usage_file, *names in _MEMORY_NAMES:
            anonymous, mapped, active, inactive = (int(statistics.get(x, 0)) for x in names)
            match _words(folder / limit_file) + _words(folder / usage_file):
                case [limit, usage]:
                    used = int(usage) - max(active + inactive - mapped, 0)
                    most = int(limit) if limit.isdigit() else math.inf
                    groups.append(_MemoryGroup(most, used, anonymous))
    return groups


def _own_anonymous_bytes() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)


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
