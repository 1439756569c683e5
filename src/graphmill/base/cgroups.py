"""The limits that Linux control groups (v1 and v2) put on this process.

A container's limit is on the root of the hierarchy that it sees. That of a SLURM job or a systemd
slice is on the process's own cgroup or on any ancestor, so the tightest of them all counts.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


@functools.cache
def cores() -> int | None:
    """The cores that the cgroup's processes share: its CPU quota, rounded up, or its cpuset."""
    limits = [
        *_read("cpu", _quota, "cpu.max"),
        *_read("cpu", _quota, "cpu.cfs_quota_us", "cpu.cfs_period_us"),
        *_read("cpuset", _listed, "cpuset.cpus.effective"),
        *_read("cpuset", _listed, "cpuset.effective_cpus"),
    ]
    return min(limits, default=None)


@functools.cache
def memory() -> int | None:
    """In bytes. For no limit, v1 gives a huge number."""
    limits = [*_read("memory", int, "memory.max"), *_read("memory", int, "memory.limit_in_bytes")]
    return min(limits, default=None)


def _quota(text: str) -> int:
    quota, period = map(int, text.split())
    return -(-quota // period)


def _listed(text: str) -> int:
    """Counts the cores in a list such as "0-3,8"."""
    ranges = (part.split("-") for part in text.split(","))
    return sum(int(ends[-1]) - int(ends[0]) + 1 for ends in ranges)


def _read(controller: str, parse: Callable[[str], int], *files: str) -> Iterator[int]:
    """Each limit that is set. One that is not reads "max" or -1, or has no file."""
    for folder in _folders(controller):
        with contextlib.suppress(OSError, ValueError):
            if (limit := parse(" ".join((folder / file).read_text() for file in files))) > 0:
                yield limit


def _folders(controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup and of its ancestors, as far up as they are mounted."""
    try:
        groups, mounts = (
            os.fsdecode((_ROOT / "proc/self" / file).read_bytes())
            for file in ("cgroup", "mountinfo")
        )
    except OSError:
        yield from (_ROOT / "sys/fs/cgroup", _ROOT / "sys/fs/cgroup" / controller)
        return
    # v2 has one hierarchy, whose line names no controller.
    lines = re.findall(r"^\d+:([^:]*):(.*)$", groups, re.MULTILINE)
    own = {name: PurePosixPath(path) for names, path in lines for name in names.split(",")}
    found = re.findall(r"^(?:\S+ ){3}(\S+) /(\S*) .* - cgroup(2?) \S* (\S+)$", mounts, re.MULTILINE)
    for top, mounted_at, is_v2, options in found:
        group = own.get("" if is_v2 else controller)
        if group and (is_v2 or controller in options.split(",")):
            top, folder = _unescaped(top), _ROOT / _unescaped(mounted_at)
            if group.is_relative_to(top):
                below = group.relative_to(top)
                yield from (folder / each for each in (below, *below.parents))


def _unescaped(path: str) -> str:
    """mountinfo writes spaces and backslashes in octal, and systemd's names hold backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)
