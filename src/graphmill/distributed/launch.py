"""Starts the ranks of `--workers N` on this machine, watches them, and leaves none behind.

They meet through a file and talk over loopback, so nothing listens on the network.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from graphmill.base.signals import handling
from graphmill.base.threads import start_thread
from graphmill.distributed.group import RENDEZVOUS

_LIFELINE = "GRAPHMILL_LIFELINE"
# After one rank has ended badly, the others get this long to say why, or to end by themselves.
_GRACE_SECONDS = 3.0


def run_workers(command: list[str], count: int) -> tuple[int, str | None]:
    """Runs the command as `count` ranks. Gives the exit status, and what failed first."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    workers: list[subprocess.Popen[bytes]] = []

    def forward(number: int, frame: object) -> None:
        for worker in workers:
            worker.send_signal(number)

    forwarding = handling([signal.SIGINT, signal.SIGTERM], forward)
    with tempfile.TemporaryDirectory(prefix="graphmill-") as folder, forwarding:
        watched, held = os.pipe()
        shared = {RENDEZVOUS: folder, _LIFELINE: str(watched)}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
        shared |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
        try:
            for rank in range(count):
                own = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
                # A group of its own, so that Ctrl-C reaches a rank once: from us.
                options = {"pass_fds": [watched], "process_group": 0, "stdin": subprocess.DEVNULL}
                workers.append(subprocess.Popen(command, env=os.environ | shared | own, **options))  # type: ignore[call-overload]
            return _watch(workers, Path(folder))
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
            os.close(watched)
            os.close(held)


def _watch(workers: list["subprocess.Popen[bytes]"], folder: Path) -> tuple[int, str | None]:
    failed: list[int] = []
    deadline = float("inf")
    while time.monotonic() < deadline:
        statuses = [worker.poll() for worker in workers]
        failed += [rank for rank, status in enumerate(statuses) if status and rank not in failed]
        if None not in statuses:
            break
        if failed:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(0.02)
    if not failed:
        return 0, None
    rank, status = failed[0], workers[failed[0]].returncode
    if status in (-signal.SIGINT, -signal.SIGTERM):
        status = 128 - status
    if status < 0:
        cause = signal.Signals(-status).name
        hint = " The system sends that when memory runs out." if cause == "SIGKILL" else ""
        return 1, f"Rank {rank} was killed by {cause}, so all ranks were stopped.{hint}"
    report = folder / f"error-{rank}"
    return status, report.read_text("utf-8") if report.exists() else None


def end_with_launcher() -> None:
    """In a rank: exits when the launcher does, even if that was killed."""

    def watch(descriptor: int) -> None:
        os.read(descriptor, 1)
        os._exit(1)

    if lifeline := os.environ.pop(_LIFELINE, None):
        start_thread(lambda: watch(int(lifeline)))


def report_to_launcher(message: str) -> bool:
    """In a rank: hands over an error, so that it is printed once. False without a launcher."""
    if RENDEZVOUS not in os.environ:
        return False
    (Path(os.environ[RENDEZVOUS]) / f"error-{os.environ['RANK']}").write_text(message, "utf-8")
    return True
