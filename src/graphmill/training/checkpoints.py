"""A folder of numbered checkpoints. Each is a save of the job's state and the loop's cursor."""

import contextlib
import copy
import dataclasses
import json
import re
import shutil
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graphmill import store
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, printable
from graphmill.base.messages import in_bytes, log, warn
from graphmill.base.paths import as_path
from graphmill.distributed.group import Group
from graphmill.distributed.save import distributed_save
from graphmill.store.manifest import read_manifest
from graphmill.training.job import ChunkResult, Job
from graphmill.training.model import History
from graphmill.training.settings import TrainingSettings

KIND = "checkpoint"
# A longer run, or a smaller step after a divergence, may go on from a checkpoint.
_MAY_CHANGE = ("epochs", "learning_rate")
# A run's working files, such as partitions on disk, lie in this folder beside its checkpoints.
SCRATCH = ".graphmill.scratch"
_MAX_BINS = 32
_LOCK = ".graphmill.run"
# The ranks of a run that was just killed need a moment to end.
_LOCK_SECONDS = 1
# Each thread's claims, so that `fit` can run within a command's, and the loop within `fit`'s.
_claims: set[tuple[threading.Thread, Path]] = set()


@dataclass
class Cursor:
    """Where training stands, and the sums of the epoch under way."""

    epoch: int = 0
    chunk: int = 0
    samples: int = 0
    loss: float = 0.0
    scored: int = 0
    phases: dict[str, float] = field(default_factory=dict)
    # The (loss, scored) of each run of `bin_chunks` chunks, for the curve of a single long epoch.
    bins: list[list[float]] = field(default_factory=list)
    bin_chunks: int = 1
    history: History = field(default_factory=list)

    def is_sound(self) -> bool:
        counts = [self.epoch, self.chunk, self.samples, self.scored, self.bin_chunks - 1]
        sums = [self.loss, *self.phases.values(), *(x for a, b in self.bins for x in (a, b))]
        for entry in self.history:
            scores = entry.keys() - {"phases", "phases_by_rank", "trace"}
            sums += [entry[name] for name in scores | {"epoch", "loss", "seconds", "samples"}]
        return (
            all(isinstance(count, int) and count >= 0 for count in counts)
            and all(isinstance(each, int | float) for each in sums)
            and isinstance(self.bins, list)
            and len(self.bins) == -(-self.chunk // self.bin_chunks) <= _MAX_BINS
            and isinstance(self.history, list)
            and len(self.history) == self.epoch
        )

    def advance(self, tally: ChunkResult) -> None:
        if self.chunk == _MAX_BINS * self.bin_chunks:
            self.bins = np.reshape(self.bins, (-1, 2, 2)).sum(axis=1).tolist()
            self.bin_chunks *= 2
        if self.chunk % self.bin_chunks == 0:
            self.bins.append([0.0, 0.0])
        self.bins[-1][0] += tally.loss
        self.bins[-1][1] += tally.scored
        self.chunk += 1
        self.samples += tally.samples
        self.loss += tally.loss
        self.scored += tally.scored


def _path(folder: Path, number: int) -> Path:
    return folder / f"checkpoint-{number:06}"


def _numbers(folder: Path) -> list[int]:
    names = (path.name for path in folder.glob("checkpoint-*"))
    return sorted(int(name[11:]) for name in names if re.fullmatch(r"checkpoint-\d{6,}", name))


def _whole(folder: Path) -> list[int]:
    return [number for number in _numbers(folder) if store.is_store(_path(folder, number))]


def _next_number(folder: Path) -> int:
    return max(_numbers(folder), default=0) + 1


def latest_checkpoint(folder: store.Folder) -> store.Stored | None:
    """The latest that can be opened, if there is one."""
    for number in reversed(_whole(as_path(folder))):
        with contextlib.suppress(InputError):  # resuming reports the damage
            return store.open_store(_path(as_path(folder), number), KIND)
    return None


@contextlib.contextmanager
def claimed(
    checkpoint: store.Folder | None, resume: bool, save_to: store.Folder | None, group: Group
) -> Iterator[None]:
    """Keeps other runs out of a folder of checkpoints. Without `resume`, it refuses a folder whose
    checkpoint is the only copy of some work. Enter it before reading, and leave it after saving."""
    with contextlib.ExitStack() as stack:
        with group.raise_on_all():
            if checkpoint is not None and group.rank == 0:
                _claim(stack, as_path(checkpoint), resume, save_to)
        yield


def _claim(
    stack: contextlib.ExitStack, folder: Path, resume: bool, save_to: store.Folder | None
) -> None:
    if (claim := (threading.current_thread(), folder.resolve())) in _claims:
        return
    store.check_destination(_path(folder, _next_number(folder)), KIND)
    for new in reversed([each for each in (folder, *folder.parents) if not each.exists()]):
        new.mkdir(exist_ok=True)
        stack.callback(_remove_if_empty, new)
    refusal = (
        f"Another run is training with the checkpoints in {printable(folder)}. "
        "Wait for it to end, or name another folder."
    )
    stack.enter_context(store.locked(folder / _LOCK, _LOCK_SECONDS, refusal, keep=False))
    _claims.add(claim)
    stack.callback(_claims.discard, claim)
    whole = _whole(folder)
    if whole and not resume and _is_only_copy(latest := _path(folder, whole[-1]), save_to):
        raise InputError(
            f"{printable(latest)} is an unfinished run. Go on with {option('resume', True)} and "
            f"its data and settings. To start again, {_ways_to_start_again(latest)}."
        )
    for torn in set(_numbers(folder)) - set(whole):
        store.remove(_path(folder, torn))
    shutil.rmtree(folder / SCRATCH, ignore_errors=True)
    stack.callback(shutil.rmtree, folder / SCRATCH, ignore_errors=True)


def discard_unfinished(folder: store.Folder) -> None:
    """Once a run's model is saved. A full disk may have kept it from a last checkpoint, and an
    earlier one would pass for an unfinished run."""
    paths = [_path(as_path(folder), number) for number in _whole(as_path(folder))]
    if paths and not store.open_store(paths[-1], KIND).meta.get("finished"):
        for path in paths:
            store.remove(path)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _is_only_copy(path: Path, save_to: store.Folder | None) -> bool:
    """A run whose checkpoints lie in its model's folder is not over until that model is saved."""
    stored = store.open_store(path, KIND)
    if save_to is None or as_path(save_to).resolve() != path.parent.parent.resolve():
        return not stored.meta.get("finished")
    if not store.is_store(save_to):
        return True
    with stored.understood():
        histories = stored.meta["cursor"], read_manifest(as_path(save_to))["meta"]
        ours, saved = (json.dumps(each.get("history")) for each in histories)
        if ours == saved and not stored.meta["cursor"]["chunk"]:
            return False
    written = [(each / store.MANIFEST).stat().st_mtime_ns for each in (path, as_path(save_to))]
    return not stored.meta.get("finished") or written[0] >= written[1]


def _ways_to_start_again(path: Path) -> str:
    return f"name another folder, or delete {printable(path.with_name('checkpoint-*'))}"


class Checkpoints:
    """Of a folder that this run has `claimed`."""

    def __init__(
        self, folder: store.Folder, trainer: TrainingSettings, job: Job, group: Group
    ) -> None:
        self._folder, self._trainer, self._job, self._group = as_path(folder), trainer, job, group
        self._warned = False

    def latest(self) -> Path | None:
        """The last whole checkpoint, as rank 0 sees the folder."""
        number = self._group.all_gather_json(max(_whole(self._folder), default=None))[0]
        return None if number is None else _path(self._folder, number)

    def _identity(self) -> dict[str, Any]:
        return {
            "trainer": type(self._trainer).__name__,
            "settings": json.loads(json.dumps(self._trainer.stored_values())),
            "fingerprint": self._job.fingerprint,
        }

    def would_crowd_out_model(self) -> bool:
        """Whether the disk has room for the model, but would not after one more checkpoint."""
        group = self._group
        checkpoint, model = group.all_reduce(self._job.saved_bytes()).tolist()
        free = -1
        with contextlib.suppress(OSError):  # the next checkpoint makes a deleted folder anew
            free = shutil.disk_usage(self._folder).free if group.rank == 0 else free
        replaces = len(_whole(self._folder)) >= self._trainer.keep_checkpoints
        needed = checkpoint if replaces else checkpoint + model
        crowded = group.all_gather_json(model <= free < needed)[0]
        if crowded and not self._warned and group.rank == 0:
            self._warned = True
            warn(
                f"{printable(self._folder)} has {in_bytes(free)} free, too little for a checkpoint "
                f"of {in_bytes(checkpoint)} and a model of {in_bytes(model)}. Until there is more, "
                "only Ctrl-C or SIGTERM writes a checkpoint."
            )
        return crowded

    def save(self, cursor: Cursor, best: dict[str, Array], finished: bool) -> None:
        group = self._group
        path = _path(self._folder, group.all_gather_json(_next_number(self._folder))[0])
        with distributed_save(group, path, KIND) as writer:
            self._job.save(writer)
            if best:
                self._job.write_arrays(writer, best, "best.")
            writer.meta.update(self._identity(), cursor=dataclasses.asdict(cursor))
            writer.meta.update(ranks=group.size, has_best=bool(best), finished=finished)
        with group.raise_on_all():
            kept = _whole(self._folder)[-self._trainer.keep_checkpoints :]
            for old in _numbers(self._folder) if group.rank == 0 else ():
                if old not in kept:
                    store.remove(_path(self._folder, old))

    def restore(self, path: Path) -> tuple[Cursor, dict[str, Array]]:
        with self._group.raise_on_all():
            stored = store.open_store(path, KIND, verify=self._group.size == 1)
            stored.verify(self._group.rank, self._group.size)
            with stored.understood():
                self._refuse_if_other(path, stored.meta)
                cursor, has_best = self._cursor_in(stored), bool(stored.meta["has_best"])
        if (cursor.epoch, cursor.chunk) > (self._trainer.epochs, 0):
            raise InputError(
                f"{printable(path)} is already past {option('epochs', self._trainer.epochs)}. "
                f"Ask for more epochs. To start again, {_ways_to_start_again(path)}."
            )
        if not self._job.has_data_of(stored, cursor.history):
            raise _trained_otherwise(
                path, stored.meta, f"on other data, or from another {option('init')}"
            )
        self._job.restore(stored)
        if not has_best:
            return cursor, {}
        best = {name: copy.deepcopy(array) for name, array in self._job.arrays().items()}
        self._job.read_arrays(stored, best, "best.")
        return cursor, best

    def _cursor_in(self, stored: store.Stored) -> Cursor:
        cursor, limit = Cursor(**stored.meta["cursor"]), self._job.chunks_per_epoch
        if not cursor.is_sound():
            raise stored.damaged("its cursor is not one that training could reach")
        has_moved = self._job.chunks_depend_on_ranks and stored.meta["ranks"] != self._group.size
        if has_moved or not self._job.has_order_of(stored):
            if cursor.chunk:
                log.info("The work is shared out differently now, so this epoch begins again.")
            cursor = Cursor(epoch=cursor.epoch, history=cursor.history)
        if self._job.watched and not all(self._job.watched in each for each in cursor.history):
            raise stored.damaged(f"its history lacks {self._job.watched}")
        if limit is not None and cursor.chunk > limit:
            raise stored.damaged("its cursor lies outside the data")
        return cursor

    def _refuse_if_other(self, path: Path, saved: dict[str, Any]) -> None:
        ours = self._identity()
        changed = [
            option(name, saved["settings"][name])
            if saved["settings"][name] is not None
            else f"no {option(name)}"
            for name, value in ours["settings"].items()
            if name not in _MAY_CHANGE and saved["settings"].get(name, value) != value
        ]
        if saved["trainer"] != ours["trainer"]:
            difference = f"by {saved['trainer']}, not {ours['trainer']}"
        elif changed:
            difference = "with " + ", ".join(changed)
        elif saved["fingerprint"] != ours["fingerprint"]:
            difference = f"on other data, or from another {option('init')}"
        else:
            return
        raise _trained_otherwise(path, saved, difference)


def _trained_otherwise(path: Path, saved: dict[str, Any], difference: str) -> InputError:
    # Until the run has finished there is no model to start from, and its folder is refused.
    anew = (
        f"Or leave out {option('resume', True)}, and start from a saved model with {option('init')}"
        if saved.get("finished")
        else f"Once it ends, {option('init')} starts from its model. To start again, "
        + _ways_to_start_again(path)
    )
    return InputError(
        f"{printable(path)} was trained {printable(difference)}. Resume with the same data and "
        f"settings. {anew}."
    )
