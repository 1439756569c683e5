"""Turns a broken exchange into an error that names its cause.

A backend says only that a connection closed or a wait timed out. So the ranks that are still alive
sign a list in torch's key-value store, where a failing rank also leaves its reason. An error of
this rank's own GPU, or of NCCL on it, says nothing about the others, and is reported as it is.
"""

import contextlib
import json
import re
import secrets
import time
from collections.abc import Iterator
from typing import Any

from graphmill.base.errors import DivergedError, GroupError, InputError, option, printable, require

_SIGNING_SECONDS = 2.0
# In torch's words. Of NCCL's errors, only the remote one is about another rank.
_GPU_FAULT = re.compile(r"(NCCL|CUDA) error")
_REMOTE_FAULT = re.compile(r"ncclRemoteError|remote process exited")
_TIMEOUT = re.compile(r"timed? ?out", re.IGNORECASE)


def described(error: BaseException) -> dict[str, str]:
    return {
        "type": type(error).__name__,
        "message": str(error)[:2000],
        "input": str(isinstance(error, InputError)),
    }


def raised_by(rank: int, report: dict[str, str]) -> Exception:
    """Another rank's error, to raise on this one."""
    message = printable(report["message"])
    if report["input"] != "True":
        return GroupError(f"Rank {rank} failed with {report['type']}: {message}")
    return (DivergedError if report["type"] == "DivergedError" else InputError)(message)


def _store() -> Any:
    dist = require("torch.distributed", "torch")
    return dist.PrefixStore("graphmill", dist.distributed_c10d._get_default_store())


def announce(rank: int, error: BaseException) -> None:
    """Leaves this rank's reason for the others, who will find its connections closed."""
    with contextlib.suppress(Exception):
        _store().compare_set("cause", "", json.dumps([rank, described(error)]))


@contextlib.contextmanager
def explained(group: Any) -> Iterator[None]:
    try:
        yield
    except require("torch", "torch").OutOfMemoryError:
        raise  # for the caller, who knows what to lower
    except RuntimeError as error:
        if not _GPU_FAULT.search(str(error)) or _REMOTE_FAULT.search(str(error)):
            raise _explanation(group, error) from error
        announce(group.rank, error)
        raise GroupError(
            f"An exchange between GPUs failed on rank {group.rank}. Run with NCCL_DEBUG=WARN for "
            f"its cause. torch says: {_words_of(error)}"
        ) from error


def _words_of(error: RuntimeError) -> str:
    return printable(" ".join(str(error).split())[:1000])


def _explanation(group: Any, error: RuntimeError) -> Exception:
    absent = []
    with contextlib.suppress(Exception):  # the store itself may have gone with its rank
        store = _store()
        store.set(f"alive/{group.rank}", "")
        deadline = time.monotonic() + _SIGNING_SECONDS
        while not store.check(["cause"]) and time.monotonic() < deadline:
            time.sleep(0.05)
        if store.check(["cause"]):
            return raised_by(*json.loads(store.get("cause")))
        absent = [rank for rank in range(group.size) if not store.check([f"alive/{rank}"])]
    who = "Another rank" if not absent else "Rank " + " or ".join(map(str, absent[:8]))
    if _REMOTE_FAULT.search(str(error)) and not absent:
        return GroupError(
            f"NCCL on rank {group.rank} lost its connection to another rank, though none is known "
            f"to have died. Check the network between the GPUs. torch says: {_words_of(error)}"
        )
    if _TIMEOUT.search(str(error)):
        return GroupError(
            f"{who} is stuck: rank {group.rank} waited {group.timeout:g} s for it. "
            f"If it is only slow, raise {option('timeout')}."
        )
    return GroupError(f"{who} has died or cannot be reached, so rank {group.rank} stops too.")


@contextlib.contextmanager
def while_meeting(rank: int, size: int, timeout: float) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise GroupError(
            f"Rank {rank} could not meet all {size} ranks within {timeout:g} s. Check that all "
            "started, and set GLOO_SOCKET_IFNAME to the network interface that joins the hosts. "
            f"torch says: {printable(str(error).splitlines()[0][:200])}"
        ) from error


def fresh_round(store: Any, rank: int, size: int) -> Any:
    """A corner of the store that no earlier start of these ranks has used.

    Each rank posts a new token, and rank 0 answers under that token, so a stale answer is never
    read. Rank 0 may see a stale token, and so answers whatever it sees until each rank confirms.
    """
    dist, token = require("torch.distributed", "torch"), secrets.token_hex(8)
    if rank:
        store.set(f"graphmill/token/{rank}", token)
        token = store.get(f"graphmill/answer/{token}").decode()
        store.set(f"graphmill/confirmed/{token}/{rank}", "")
        return dist.PrefixStore(token, store)
    deadline, waiting = time.monotonic() + store.timeout.total_seconds(), set(range(1, size))
    while waiting:
        for other in list(waiting):
            if store.check([f"graphmill/confirmed/{token}/{other}"]):
                waiting.remove(other)
            elif store.check([f"graphmill/token/{other}"]):
                store.set(
                    f"graphmill/answer/{store.get(f'graphmill/token/{other}').decode()}", token
                )
        if time.monotonic() > deadline:
            raise RuntimeError(f"rank {min(waiting, default=0)} did not arrive")
        time.sleep(0.02)
    return dist.PrefixStore(token, store)
