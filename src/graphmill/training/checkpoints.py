"""A folder of numbered checkpoints. Each is a save of the job's state and the loop's cursor."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, printable
from graphmill.io import store
from graphmill.training.job import History, Job, Tally, Trainer

KIND = "checkpoint"
# A longer run, or a smaller step after a divergence, may go on from a checkpoint.
_MAY_CHANGE = ("epochs", "learning_rate")
_MAX_BINS = 32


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

    def advance(self, tally: Tally) -> None:
        if self.chunk == _MAX_BINS * self.bin_chunks:
            self.bins = np.reshape(self.bins, (-1, 2, 2)).sum(axis=1).tolist()
            self.bin_chunks *= 2
        if self.chunk % self.bin_chunks == 0:
            self.bins.append([0.0, 0.0])
        self.bins[-1][0] += float(tally.loss)
        self.bins[-1][1] += int(tally.scored)
        self.chunk += 1
        self.samples += int(tally.samples)
        self.loss += float(tally.loss)
        self.scored += int(tally.scored)


class Checkpoints:
    def __init__(self, folder: store.Folder, trainer: Trainer, job: Job) -> None:
        self._folder, self._trainer, self._job = Path(folder), trainer, job
        store.check_destination(self._path(self._last_number() + 1), KIND)

    def _path(self, number: int) -> Path:
        return self._folder / f"checkpoint-{number:06}"

    def _numbers(self) -> list[int]:
        names = (path.name for path in self._folder.glob("checkpoint-*"))
        return sorted(int(name[11:]) for name in names if re.fullmatch(r"checkpoint-\d{6,}", name))

    def _last_number(self) -> int:
        return max(self._numbers(), default=0)

    def latest(self) -> Path | None:
        paths = map(self._path, reversed(self._numbers()))
        return next(filter(store.is_store, paths), None)

    def _identity(self) -> dict[str, Any]:
        return {
            "trainer": type(self._trainer).__name__,
            "settings": json.loads(json.dumps(self._trainer._stored())),
            "fingerprint": self._job.fingerprint,
        }

    def save(self, cursor: Cursor, best: dict[str, Array]) -> Path:
        path = self._path(self._last_number() + 1)
        with store.saving(path, KIND) as writer:
            self._job.save(writer)
            for name, array in best.items():
                writer.array(f"best.{name}", array)
            writer.meta.update(self._identity(), cursor=dataclasses.asdict(cursor))
        paths = list(map(self._path, self._numbers()))
        kept = list(filter(store.is_store, paths))[-self._trainer.keep_checkpoints :]
        for old in paths:
            if old not in kept:
                store.remove(old)
        return path

    def restore(self, path: Path) -> tuple[Cursor, dict[str, Array]]:
        # Every byte is about to be read anyway.
        stored = store.open_store(path, KIND, verify=True)
        with stored.understood():
            self._refuse_if_other(path, stored.meta)
            cursor = Cursor(**stored.meta["cursor"])
            limit = self._job.chunks_per_epoch
            if min(cursor.epoch, cursor.chunk) < 0 or (limit is not None and cursor.chunk > limit):
                raise stored.damaged("its cursor lies outside the data")
        if (cursor.epoch, cursor.chunk) > (self._trainer.epochs, 0):
            raise InputError(
                f"{printable(path)} is already past {option('epochs', self._trainer.epochs)}. "
                f"Ask for more epochs, or start again without {option('resume', True)}."
            )
        self._job.restore(stored)
        best = {
            name: np.array(stored.array(f"best.{name}", array.dtype, array.shape))
            for name, array in self._job.arrays().items()
            if f"best.{name}" in stored
        }
        return cursor, best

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
            difference = "on other data"
        else:
            return
        raise InputError(
            f"{printable(path)} was trained {printable(difference)}. Resume with the same data and "
            f"settings, or start a new run from a saved model with {option('init')}."
        )
