"""The memory and CPU limits of a container or a batch job."""

import os
from pathlib import Path

import pytest

from fmchurn.utils import resources


@pytest.fixture
def write_cgroups(monkeypatch):
    """A function that writes this process's control groups, and their files."""
    monkeypatch.setattr(resources, "OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(resources, "CGROUPS", Path("groups"))

    def write_files(groups, files):
        Path("own").write_text(groups + "\n")
        for name, content in files.items():
            Path("groups", name).parent.mkdir(parents=True, exist_ok=True)
            Path("groups", name).write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 5000}),
        ("0::/job/step", {"job/memory.max": 5000, "job/step/memory.max": "max"}),
        ("0::/job/step", {"job/memory.max": 9000, "job/step/memory.max": 5000}),
        ("5:cpu:/a\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": 5000}),
        ("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 5000}),
    ],
)
def test_get_total_memory_takes_lowest_ancestor_limit(groups, files, write_cgroups):
    write_cgroups(groups, {})
    assert resources.get_total_memory() > 1e9
    write_cgroups(groups, files)
    assert resources.get_total_memory() == 5000


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/job/step", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": 300, "cpu/cpu.cfs_period_us": 100}, 3),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 64),
    ],
)
def test_count_cores_respects_cpu_quota(groups, files, expected, write_cgroups, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    write_cgroups(groups, files)
    assert resources.count_cores() == expected
