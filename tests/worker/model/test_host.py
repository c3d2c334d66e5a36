"""Container limits, read from cgroup files laid out as the kernel does."""

import psutil
import pytest

from prefixgate_worker.model import host


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return write


def test_version_2_limits_of_an_ancestor_apply(cgroups):
    cgroups(
        {
            "membership": "0::/pod/worker",
            "pod/worker/memory.max": "max",
            "pod/worker/memory.current": "100",
            "pod/worker/cpu.max": "max 100000",
            "pod/memory.max": "1000",
            "pod/memory.current": "400",
            "pod/memory.stat": "anon 350\ninactive_file 50",
            "pod/cpu.max": "350000 100000",
        }
    )
    assert (host.free_memory_bytes(), host.usable_cores()) == (650, 3)


def test_version_1_limits_mounted_at_the_root_apply(cgroups):
    cgroups(
        {
            "membership": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            "memory/memory.limit_in_bytes": "1000",
            "memory/memory.usage_in_bytes": "300",
            "cpu,cpuacct/cpu.cfs_quota_us": "50000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
        }
    )
    assert (host.free_memory_bytes(), host.usable_cores()) == (700, 1)


def test_without_cgroups_the_machine_and_the_affinity_mask_decide(cgroups):
    assert 0 < host.free_memory_bytes() <= psutil.virtual_memory().total
    assert host.usable_cores() == 12
