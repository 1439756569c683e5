"""A command as one of many processes: starting them, joining them, and leaving."""

import importlib.util
import os
import sys
from typing import NoReturn

from graphmill.base.errors import InputError, require
from graphmill.distributed import failures
from graphmill.distributed import launch as launcher
from graphmill.distributed.group import CpuGroup, Group


def launch(words: list[str], workers: int) -> tuple[int, str | None]:
    if importlib.util.find_spec("torch") is None:
        require("torch", "torch")
    if os.name != "posix":
        raise InputError("--workers needs Linux or macOS. Start the ranks with torchrun instead.")
    return launcher.run_workers([sys.executable, "-m", "graphmill", *words], workers)


def join(workers: int, timeout: float, device: str = "cpu") -> Group:
    launcher.end_with_launcher()
    if workers not in (1, int(os.environ["WORLD_SIZE"])):
        raise InputError("torchrun has started the ranks already. Leave out --workers.")
    return (CpuGroup if device == "cpu" else Group)(timeout=timeout)


def leave(group: Group) -> None:
    group.all_reduce(0)  # nobody hangs up on a rank that is still receiving
    require("torch.distributed", "torch").destroy_process_group()


def fail(status: int, message: str, error: Exception) -> NoReturn:
    rank = int(os.environ["RANK"])
    if "torch.distributed" in sys.modules:
        failures.announce(rank, error)
    if not launcher.report_to_launcher(message):
        print(f"Error on rank {rank}: {message}", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    # An ordinary exit would wait for exchanges that can no longer finish.
    os._exit(status)
