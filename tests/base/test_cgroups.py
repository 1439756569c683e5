"""Limits on made-up trees of /proc and /sys, for a host of 64 cores."""

import os
import sys

import pytest

import graphmill as gm
from graphmill.base import arrays, cgroups
from graphmill.base.threads import thread_count

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")

MB, UNLIMITED = 10**6, 9223372036854771712


def v1(controllers, top="/", at=None):
    at = at or f"/sys/fs/cgroup/{controllers}"
    return f"37 36 0:33 {top} {at} rw,relatime shared:9 - cgroup cgroup rw,{controllers}\n"


def v2(top="/", at="/sys/fs/cgroup"):
    return f"35 24 0:30 {top} {at} rw,nosuid - cgroup2 cgroup2 rw,nsdelegate\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Files' names start from /sys/fs/cgroup."""

    def make(groups, mounts, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        if groups is not None:
            disk = "24 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            files |= {"proc/self/cgroup": groups, "proc/self/mountinfo": disk + mounts}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        forget()

    def forget():
        cgroups.cores.cache_clear()
        cgroups.memory.cache_clear()

    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    yield make
    forget()


# Each allows 3 cores and 200 MB.
LIMITED = {
    "a container, v2": ("0::/", v2(), {"cpu.max": "250000 100000", "memory.max": 200 * MB}),
    "a container without /proc": (None, "", {"cpu.max": "300000 100000", "memory.max": 200 * MB}),
    "a container, v1": (
        "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
        v1("memory", "/docker/abc") + v1("cpu,cpuacct", "/docker/abc"),
        {
            "cpu,cpuacct/cpu.cfs_quota_us": 150_000,
            "cpu,cpuacct/cpu.cfs_period_us": 50_000,
            "memory/memory.limit_in_bytes": 200 * MB,
            "memory/docker/memory.limit_in_bytes": MB,  # a container within this one
        },
    ),
    "a systemd slice": (
        "0::/user.slice/user-7.slice/run.scope",
        v2(),
        {
            "user.slice/cpu.max": "300000 100000",
            "user.slice/memory.max": 900 * MB,
            "user.slice/user-7.slice/cpu.max": "800000 100000",
            "user.slice/user-7.slice/memory.max": 200 * MB,
            "user.slice/user-7.slice/run.scope/cpu.max": "max 100000",
            "user.slice/user-7.slice/run.scope/memory.max": "max",
            "user.slice/user-8.slice/memory.max": MB,
        },
    ),
    "SLURM, v1 beside v2": (
        "5:memory:/slurm/job_9/step_0\n4:cpuset:/slurm/job_9\n1:name=systemd:/other\n0::/other",
        v1("memory") + v1("cpuset") + v2(at="/sys/fs/cgroup/unified"),
        {
            "cpuset/cpuset.effective_cpus": "0-63",
            "cpuset/slurm/job_9/cpuset.effective_cpus": "4-5,36",
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/other/memory.limit_in_bytes": MB,
            "memory/slurm/job_9/memory.limit_in_bytes": 200 * MB,
            "memory/slurm/job_9/step_0/memory.limit_in_bytes": UNLIMITED,
        },
    ),
    "escaped names": (
        r"0::/a\x2db/c:d",
        v2(r"/a\134x2db", r"/sys/fs/cgroup/my\040mount"),
        {"my mount/c:d/cpuset.cpus.effective": "1-3", "my mount/c:d/memory.max": 200 * MB},
    ),
}
FREE = {
    "no cgroups": (None, "", {}),
    "v2": ("0::/a", v2(), {"a/cpu.max": "max 100000", "a/cpuset.cpus.effective": ""}),
    "v1": (
        "2:cpu:/\n1:memory:/",
        v1("cpu") + v1("memory"),
        {
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100_000,
            "memory/memory.limit_in_bytes": UNLIMITED,
        },
    ),
    "another cgroup's mount": ("0::/ours", v2("/theirs"), {"memory.max": MB}),
}


@pytest.mark.parametrize("name", LIMITED)
def test_the_tightest_limit_is_seen(host, name):
    host(*LIMITED[name])
    assert (thread_count(None), arrays.memory_limit()) == (3, 200 * MB)
    with pytest.raises(gm.InputError, match="this container or job may use 200 MB"):
        arrays.check_fits(201 * MB, "The model", "Lower dim.")


@pytest.mark.parametrize("name", FREE)
def test_without_a_limit_the_whole_machine_is_used(host, name):
    host(*FREE[name])
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert (thread_count(None), arrays.memory_limit()) == (64, installed)


def test_ranks_divide_the_cores_of_their_job_not_of_the_host(host, monkeypatch):
    host("0::/job", v2(), {"job/cpuset.cpus.effective": "0-7"})
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    for affinity in (range(8), range(2)):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=affinity: cores)
        assert thread_count(None) == 2
