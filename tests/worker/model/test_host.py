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


@pytest.mark.parametrize(
    "files",
    [
        {
            "membership": "0::/",
            "memory.max": "1000",
            "memory.current": "990",
            "memory.stat": "anon 290\nactive_file 500\ninactive_file 200\nfile_mapped 40",
        },
        {
            "membership": "4:memory:/",
            "memory/memory.limit_in_bytes": "1000",
            "memory/memory.usage_in_bytes": "990",
            "memory/memory.stat": "total_active_file 500\ntotal_inactive_file 200\n"
            "total_mapped_file 40",
        },
    ],
    ids=["v2", "v1"],
)
def test_the_page_cache_is_free_unless_a_process_has_it_mapped(cgroups, files):
    cgroups(files)
    assert host.free_memory_bytes() == 670


@pytest.mark.parametrize(
    ("own", "node", "others_bytes", "is_own"),
    [
        (1 << 26, "max", 1 << 20, True),
        (1 << 26, 1 << 26, 1 << 20, True),
        (1 << 26, "max", 1 << 27, False),  # Other services run in the container.
        ("max", 1 << 26, 0, False),
        ("max", "max", 0, False),
        (1 << 50, "max", 0, False),  # The machine has less.
    ],
)
def test_a_limit_is_the_workers_own_only_if_it_is_alone_under_it(
    cgroups, own, node, others_bytes, is_own
):
    memory = psutil.Process().memory_info()
    cgroups(
        {
            "membership": "0::/pods/worker",
            "pods/worker/memory.max": str(own),
            "pods/worker/memory.current": "0",
            "pods/worker/memory.stat": f"anon {memory.rss - memory.shared + others_bytes}",
            "pods/memory.max": str(node),
            "pods/memory.current": "0",
        }
    )
    assert host.has_own_memory_limit() == is_own


def test_without_cgroups_the_machine_and_the_affinity_mask_decide(cgroups):
    assert 0 < host.free_memory_bytes() <= psutil.virtual_memory().total
    assert host.usable_cores() == 12 and not host.has_own_memory_limit()
