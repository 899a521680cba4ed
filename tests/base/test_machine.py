import os

import pytest

from causeway.base import machine
from tests.support import python

GIB = 2**30


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Eight cores of two threads each, and 64 GiB."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)

    def write(files):
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        usual = {siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}\n" for cpu in range(16)}
        usual["proc/meminfo"] = f"MemTotal: 99999999 kB\nMemAvailable: {64 * 2**20} kB\n"
        for name, text in (usual | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write


V2 = {"proc/self/cgroup": "0::/pod/app\n"}
V1 = {"proc/self/cgroup": "2:cpu,cpuacct:/docker/1\n1:memory:/docker/1\n"}
V1_PERIOD = {"sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000\n"}, 8),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "250000 100000\n"}, 2),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "50000 100000\n"}, 1),
        (V1 | V1_PERIOD | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000\n"}, 3),
        (V1 | V1_PERIOD | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n"}, 8),
    ],
)
def test_cores_are_physical_and_within_the_quota(system, files, cores):
    assert machine.usable_cores(system(files)) == cores


def test_cores_outside_the_affinity_mask_do_not_count(system, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 8, 1})
    assert machine.usable_cores(system({})) == 2


@pytest.mark.parametrize(
    ("files", "free"),
    [
        (V2 | {"sys/fs/cgroup/memory.max": "max\n"}, 64),
        (
            V2
            | {
                "sys/fs/cgroup/memory.max": f"{4 * GIB}",
                "sys/fs/cgroup/memory.stat": f"anon {GIB}",
            },
            3,
        ),
        (V1 | {"sys/fs/cgroup/memory/docker/1/memory.limit_in_bytes": f"{2 * GIB}\n"}, 2),
    ],
)
def test_memory_follows_the_cgroup(system, files, free):
    assert machine.free_memory(system(files)) == free * GIB


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_memory_follows_ulimit(limit):
    script = f"""
import resource
from causeway.base.machine import free_memory
resource.setrlimit(resource.{limit}, (2**30, 2**30))
print(free_memory())
"""
    assert 0 < int(python("-c", script).stdout) < GIB
