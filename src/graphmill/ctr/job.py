"""Trains a click model in minibatches: pull the rows, work out their gradients, push.

Other threads read, hash, shuffle and merge the coming minibatches. The steps themselves are taken
in order, so the result is the same at any thread count. In a group, a step takes a minibatch from
every rank's part of the log.
"""

import contextlib
import itertools
import math
import zlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.base.threads import ordered_map, spans
from graphmill.ctr.fm import Machine, Minibatch
from graphmill.ctr.inputs import Inputs, permutation
from graphmill.ctr.log import NO_SAMPLES, Samples
from graphmill.ctr.model import gathered, predicted, scores_of
from graphmill.ctr.settings import ClickSettings
from graphmill.store import Stored, Writer
from graphmill.table.keys import UnfitGradientError
from graphmill.table.rows import Update
from graphmill.table.storage import saved_bytes
from graphmill.table.table import EmbeddingTable
from graphmill.table.together import in_step, total
from graphmill.training.job import ChunkResult, Job
from graphmill.training.model import History

_CHUNK_ROWS = 8192
# Every sample moves the bias, so it takes smaller steps than a row.
_BIAS_SHARE = 0.1
# The training AUC comes from a histogram of logits, so that its memory is bounded.
_BINS, _WIDEST_LOGIT = 1 << 13, 16


@dataclass(frozen=True)
class _Chunk:
    batches: list[Minibatch]
    digest: int


# A minibatch, its rows, and what takes their gradients.
_Pulled = tuple[Minibatch, Array, Callable[[Array], None]]


class ClickJob(Job):
    # Far worse than guessing.
    loss_limit = 20.0
    patience = 3
    chunks_depend_on_ranks = True

    def __init__(
        self,
        trainer: ClickSettings,
        inputs: Inputs,
        machine: Machine,
        table: EmbeddingTable,
        bias: float,
    ) -> None:
        self.table, self._trainer, self._inputs, self._machine = table, trainer, inputs, machine
        self.fingerprint, self._group = inputs.fingerprint, table._group
        self._head_spans = spans(
            len(inputs.head), max(_CHUNK_ROWS // trainer.batch_size, 1) * trainer.batch_size
        )
        self.chunks_per_epoch = (
            None if inputs.rest else int(self._group.all_reduce(len(self._head_spans), "max"))
        )
        self.watched = None if inputs.validation is None else "validation_logloss"
        # The bias and its sum of squared gradients.
        self.bias = np.array([bias, 0.0])
        self._histogram = np.zeros((2, _BINS), np.int64)
        self._best: dict[str, Array] = {}
        self._best_loss = math.inf
        # A digest of the epoch so far, which lets a resumed run tell that a long log is the same.
        self._digest = 0
        # The checksum of the whole log, once it has been read; until then, those of its chunks.
        self._checksum: int | None = None
        self._checksums: dict[int, int] = {}
        self._chunks: Generator[_Chunk, None, None] | None = None
        self._position: tuple[int, int] | None = None

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()

    def _epoch(self, epoch: int, first: int) -> Generator[_Chunk, None, None]:
        trainer, head = self._trainer, self._inputs.head
        order = permutation(len(head), trainer.seed, "head", epoch)

        def samples_of(number: int, piece: Samples | None) -> Samples:
            if piece is None:
                return head.take(order[slice(*self._head_spans[number])])
            return piece.take(permutation(len(piece), trainer.seed, "chunk", epoch, number))

        def prepare(numbered: tuple[int, Samples | None]) -> _Chunk:
            samples = samples_of(*numbered)
            digest = zlib.crc32(samples.keys.sum().tobytes() + samples.labels.tobytes())
            if self._checksum is None:
                self._checksums[numbered[0]] = samples.checksum()
            skipped = numbered[0] < first
            return _Chunk([] if skipped else Minibatch.all_of(samples, trainer.batch_size), digest)

        rest = self._inputs.rest() if self._inputs.rest else _nothing()
        try:
            pieces = itertools.chain([None] * len(self._head_spans), rest)
            chunks = ordered_map(prepare, enumerate(pieces), trainer.threads)
            if sum(chunk.digest for chunk in itertools.islice(chunks, first)) != self._digest:
                raise InputError(
                    "The checkpoint was trained on other data. Resume with the same log. Once it "
                    f"ends, {option('init')} starts from its model. To start again, name another "
                    "folder."
                )
            yield from chunks
        finally:
            rest.close()

    def train(self, epoch: int, chunks: range) -> Iterator[ChunkResult]:
        if self._chunks is None or self._position != (epoch, chunks.start):
            self.close()
            self._chunks = self._epoch(epoch, chunks.start)
        started = perf_counter()
        for number, chunk in zip(
            chunks, in_step(self._group, self._chunks, _Chunk([], 0)), strict=False
        ):
            read = perf_counter()
            loss = self._train_chunk(chunk.batches)
            self._digest, self._position = self._digest + chunk.digest, (epoch, number + 1)
            count = sum(len(batch.samples) for batch in chunk.batches)
            phases = {"read": read - started, "train": (started := perf_counter()) - read}
            yield ChunkResult(count, loss, count, phases)

    def _train_chunk(self, batches: list[Minibatch]) -> float:
        contents, group = self.table._contents, self._group
        in_place = not contents.usage and contents.settings.min_count == 1 and group.size == 1
        lacking = int(group.all_reduce(len(batches), "max")) - len(batches)
        batches = batches + [Minibatch.of(NO_SAMPLES)] * lacking
        summed, logits = 0.0, []
        for batch, rows, push in (self._in_place if in_place else self._by_key)(batches):
            gradients, found, loss, slope = self._machine.gradients(
                rows, batch, float(self.bias[0]), self._trainer.regularization
            )
            everyones, slope = group.all_reduce([loss, slope]) if group.size > 1 else (loss, slope)
            if not math.isfinite(everyones):
                return math.nan
            try:
                push(gradients)
            except UnfitGradientError:
                return math.nan
            self.bias[1] += slope**2
            rate = _BIAS_SHARE * self._trainer.learning_rate
            self.bias[0] -= rate * slope / (math.sqrt(abs(self.bias[1])) + 1)
            summed += loss
            logits.append(found)
        labels = np.concatenate([batch.samples.labels for batch in batches]).astype(np.int64)
        places = (np.concatenate(logits) / _WIDEST_LOGIT).clip(-1, 1) * (_BINS / 2 - 1) + _BINS / 2
        counts = np.bincount(labels * _BINS + places.astype(np.int64), minlength=2 * _BINS)
        self._histogram += counts.reshape(2, _BINS)
        return summed

    def _by_key(self, batches: list[Minibatch]) -> Iterator[_Pulled]:
        table, counting = self.table, self.table._settings.min_count > 1

        def push(gradients: Array) -> None:
            table.push(batch.keys, gradients[:, : table.dim])

        for batch in batches:
            if counting:  # every occurrence counts, not every minibatch
                table.pull(batch.samples.keys)
            yield batch, table.pull(batch.keys, create=not counting), push

    def _in_place(self, batches: list[Minibatch]) -> Iterator[_Pulled]:
        """The same steps, twice as fast, where no row can leave: the chunk's keys are looked up
        once, and gradients that are merged already are not merged again."""
        contents, keys = self.table._contents, np.concatenate([batch.keys for batch in batches])
        numbers = contents.use(keys, contents.index.find(keys))

        def push(gradients: Array) -> None:
            contents.rows.step([Update(batch.keys, gradients)], [rows], 0)
            contents.counters["pushes"] += 1

        for batch in batches:
            rows, numbers = numbers[: len(batch.keys)], numbers[len(batch.keys) :]
            yield batch, contents.rows.read(rows), push

    def is_finite(self, threads: int | None) -> bool:
        return super().is_finite(threads) and self.table._contents.is_finite()

    def score(self, epoch: int, loss: float) -> dict[str, float]:
        misses, clicks = self._group.all_reduce(self._histogram).astype(np.float64)
        pairs, ordered = misses.sum() * clicks.sum(), clicks @ (misses.cumsum() - misses / 2)
        scores = {"train_auc": float(ordered / pairs) if pairs else math.nan}
        self._histogram[:], self._digest = 0, 0
        if self._checksum is None:
            self._checksum = self._of_whole_log(sum(self._checksums.values()))
        if (held_out := self._inputs.validation) is not None:
            chances = predicted(self.table, self._machine, float(self.bias[0]), held_out)
            for name, value in scores_of(*gathered(self._group, held_out.labels, chances)).items():
                scores[f"validation_{name}"] = value
            if scores["validation_logloss"] < self._best_loss:
                self._best_loss, self._best = scores["validation_logloss"], self.table._to_arrays()
        return scores

    def _of_whole_log(self, checksum: int) -> int:
        """From the checksum of the rows that this rank trains on."""
        held_out = (self._inputs.validation or NO_SAMPLES).checksum()
        return sum(self._group.all_gather_json(checksum + held_out)) % 2**64

    def has_data_of(self, stored: Stored, history: History) -> bool:
        """Reads the log through, if the checkpoint's run had. `_epoch` checks a part of a pass."""
        inputs, group = self._inputs, self._group
        with stored.understood():
            size, checksum = (stored.meta["click"].get(name) for name in ("size", "checksum"))
        if group.all_reduce(None not in (size, inputs.size) and size != inputs.size, "max"):
            return False
        if not history:
            return True
        rows, summed = 0, 0
        with group.raise_on_all(), contextlib.closing((inputs.rest or _nothing)()) as rest:
            for samples in itertools.chain([inputs.head], rest):
                rows, summed = rows + len(samples), summed + samples.checksum()
        self._checksum = self._of_whole_log(summed)
        if checksum is not None:
            return checksum == self._checksum
        # Saves of 0.1 have only a count of rows, which held-out ones make vary with the ranks.
        comparable = not total(group, inputs.validation is not None)
        return not comparable or total(group, rows) == history[-1]["samples"]

    def saved_bytes(self) -> tuple[int, int]:
        table, best = saved_bytes(self.table._contents), self._best.values()
        return table + sum(array.nbytes for array in best) + self._histogram.nbytes, table

    def return_to_best(self) -> None:
        """The loop does this for `arrays()`, but a table's size changes."""
        if self._best:
            self.table._from_arrays(self._best)

    def arrays(self) -> dict[str, Array]:
        return {"bias": self.bias}

    def write_arrays(self, writer: Writer, arrays: dict[str, Array], prefix: str) -> None:
        if self._group.rank == 0:
            super().write_arrays(writer, arrays, prefix)

    def save(self, writer: Writer) -> None:
        super().save(writer)
        self.table._write(writer)
        self.write_arrays(writer, {"histogram": self._group.all_reduce(self._histogram)}, "")
        for name, array in self._best.items():
            if name != "counters" or self._group.rank == 0:
                writer.array(f"best_table.{name}", array)
        writer.meta["click"] = {
            "digests": self._group.all_gather_json(self._digest),
            "size": self._inputs.size,
            "checksum": self._checksum,
            "best": list(self._best),
            "best_loss": self._best_loss if self._best else None,
        }

    def restore(self, stored: Stored) -> None:
        super().restore(stored)
        self.table = self.table._empty_copy()
        self.table._fill(stored)
        with stored.understood():
            meta, group = stored.meta["click"], self._group
            self._best = {
                name: np.array(stored.array(f"best_table.{name}")) for name in meta["best"]
            }
            self._best_loss = float(meta["best_loss"]) if self._best else math.inf
            if len(meta["digests"]) == group.size:  # or else the epoch begins anew
                self._digest = int(meta["digests"][group.rank])
                self._histogram[:] = stored.array("histogram", np.int64, (2, _BINS)) * (
                    group.rank == 0
                )
        if self._best and group.size > 1:  # each rank keeps its own part
            (best := self.table._empty_copy())._from_arrays(self._best)
            self._best = best._to_arrays()


def _nothing() -> Generator[Samples, None, None]:
    yield from ()
