"""A folder of numbered checkpoints. Each is a save of the job's state and the loop's cursor."""

import copy
import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, printable
from graphmill.base.paths import as_path
from graphmill.cluster.group import Group
from graphmill.cluster.saving import saving_together
from graphmill.io import store
from graphmill.training.job import Job, Tally
from graphmill.training.model import History
from graphmill.training.trainer import Trainer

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
    def __init__(self, folder: store.Folder, trainer: Trainer, job: Job, group: Group) -> None:
        self._folder, self._trainer, self._job, self._group = as_path(folder), trainer, job, group
        with group._together():
            store.check_destination(self._path(self._last_number() + 1), KIND)

    def _path(self, number: int) -> Path:
        return self._folder / f"checkpoint-{number:06}"

    def _numbers(self) -> list[int]:
        names = (path.name for path in self._folder.glob("checkpoint-*"))
        return sorted(int(name[11:]) for name in names if re.fullmatch(r"checkpoint-\d{6,}", name))

    def _last_number(self) -> int:
        return max(self._numbers(), default=0)

    def latest(self) -> Path | None:
        """The last whole checkpoint, as rank 0 sees the folder."""
        whole = (n for n in reversed(self._numbers()) if store.is_store(self._path(n)))
        number = self._group._gather_json(next(whole, None))[0]
        return None if number is None else self._path(number)

    def _identity(self) -> dict[str, Any]:
        return {
            "trainer": type(self._trainer).__name__,
            "settings": json.loads(json.dumps(self._trainer._stored())),
            "fingerprint": self._job.fingerprint,
        }

    def refuse_to_abandon(self, path: Path) -> None:
        """Starting the very same run again, over its unfinished self, is a forgotten `resume`."""
        with self._group._together():
            try:
                saved = store.open_store(path, KIND).meta
            except InputError:
                return
            if not saved.get("finished") and all(
                saved.get(k) == v for k, v in self._identity().items()
            ):
                raise InputError(
                    f"{printable(path)} is an unfinished run on the same data and settings. Go on "
                    f"with {option('resume', True)}, or delete it to start again."
                )

    def save(self, cursor: Cursor, best: dict[str, Array], finished: bool) -> None:
        group = self._group
        path = self._path(group._gather_json(self._last_number())[0] + 1)
        with saving_together(group, path, KIND) as writer:
            self._job.save(writer)
            if best:
                self._job.write_arrays(writer, best, "best.")
            writer.meta.update(self._identity(), cursor=dataclasses.asdict(cursor))
            writer.meta.update(ranks=group.size, has_best=bool(best), finished=finished)
        with group._together():
            paths = list(map(self._path, self._numbers())) if group.rank == 0 else []
            kept = list(filter(store.is_store, paths))[-self._trainer.keep_checkpoints :]
            for old in paths:
                if old not in kept:
                    store.remove(old)

    def restore(self, path: Path) -> tuple[Cursor, dict[str, Array]]:
        with self._group._together():
            stored = store.open_store(path, KIND, verify=self._group.rank == 0)
            with stored.understood():
                self._refuse_if_other(path, stored.meta)
                cursor, has_best = self._cursor_in(stored), bool(stored.meta["has_best"])
        if (cursor.epoch, cursor.chunk) > (self._trainer.epochs, 0):
            raise InputError(
                f"{printable(path)} is already past {option('epochs', self._trainer.epochs)}. "
                f"Ask for more epochs, or start again without {option('resume', True)}."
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
        if self._job.chunks_depend_on_ranks and stored.meta["ranks"] != self._group.size:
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
            difference = "on other data"
        else:
            return
        raise InputError(
            f"{printable(path)} was trained {printable(difference)}. Resume with the same data and "
            f"settings, or start a new run from a saved model with {option('init')}."
        )
