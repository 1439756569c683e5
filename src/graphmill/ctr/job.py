"""Trains a click model in minibatches: pull the rows, work out their gradients, push.

Other threads read, hash, shuffle and deduplicate the coming minibatches. The steps are taken in
order, so the result is the same at any thread count. In a group, a step takes a minibatch from
every rank's part of the log.
"""

import contextlib
import itertools
import math
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option
from graphmill.base.threads import ordered_map, spans
from graphmill.ctr.data import ClickData, permutation
from graphmill.ctr.fm import FactorizationMachine, Minibatch
from graphmill.ctr.log import NO_SAMPLES, Samples
from graphmill.ctr.model import gathered, predicted, scores_of
from graphmill.ctr.settings import ClickSettings
from graphmill.store import Stored, Writer
from graphmill.table.cpu import CpuTable, PulledRows
from graphmill.table.keys import UnfitGradientError
from graphmill.table.storage import saved_bytes
from graphmill.table.table import EmbeddingTable
from graphmill.training.job import ChunkResult, Job
from graphmill.training.model import History

_CHUNK_ROWS = 8192
# Every sample moves the bias, so it takes smaller steps than a row.
_BIAS_SHARE = 0.1
# The training AUC comes from a histogram of logits, so that its memory is bounded.
_BINS, _WIDEST_LOGIT = 1 << 13, 16


@dataclass(frozen=True)
class _Minibatches:
    batches: list[Minibatch]
    digest: int


class ClickJob(Job):
    # Far worse than guessing.
    loss_limit = 20.0
    patience = 3
    chunks_depend_on_ranks = True

    def __init__(
        self,
        settings: ClickSettings,
        data: ClickData,
        machine: FactorizationMachine,
        table: EmbeddingTable,
        bias: float,
    ) -> None:
        self.table, self._settings, self._data, self._machine = table, settings, data, machine
        self.fingerprint, self._group = data.fingerprint, table.group
        self._head_spans = spans(
            len(data.head), max(_CHUNK_ROWS // settings.batch_size, 1) * settings.batch_size
        )
        self.chunks_per_epoch = (
            None if data.is_long else int(self._group.all_reduce(len(self._head_spans), "max"))
        )
        self.watched = None if data.validation is None else "validation_logloss"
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
        self._chunks: Generator[_Minibatches, None, None] | None = None
        self._position: tuple[int, int] | None = None

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()

    def _epoch(self, epoch: int, first: int) -> Generator[_Minibatches, None, None]:
        settings, head = self._settings, self._data.head
        order = permutation(len(head), settings.seed, "head", epoch)

        def samples_of(number: int, piece: Samples | None) -> Samples:
            if piece is None:
                return head.take(order[slice(*self._head_spans[number])])
            return piece.take(permutation(len(piece), settings.seed, "chunk", epoch, number))

        def prepare(numbered: tuple[int, Samples | None]) -> _Minibatches:
            samples = samples_of(*numbered)
            digest = zlib.crc32(samples.keys.sum().tobytes() + samples.labels.tobytes())
            if self._checksum is None:
                self._checksums[numbered[0]] = samples.checksum()
            cuts = [] if numbered[0] < first else spans(len(samples), settings.batch_size)
            return _Minibatches([Minibatch.of(samples.cut(*span)) for span in cuts], digest)

        rest = self._data.rest()
        try:
            pieces = itertools.chain([None] * len(self._head_spans), rest)
            chunks = ordered_map(prepare, enumerate(pieces), settings.threads)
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
        padded = self._group.pad_to_longest(self._chunks, _Minibatches([], 0))
        for number, chunk in zip(chunks, padded, strict=False):
            read = perf_counter()
            loss = self._train_chunk(chunk.batches)
            self._digest, self._position = self._digest + chunk.digest, (epoch, number + 1)
            count = sum(len(batch.samples) for batch in chunk.batches)
            phases = {"read": read - started, "train": (started := perf_counter()) - read}
            yield ChunkResult(count, loss, count, phases)

    def _train_chunk(self, batches: list[Minibatch]) -> float:
        lacking = int(self._group.all_reduce(len(batches), "max")) - len(batches)
        batches, backend = batches + [Minibatch.of(NO_SAMPLES)] * lacking, self.table.backend
        if isinstance(backend, CpuTable) and backend.keeps_every_key:
            with backend.minibatches([batch.keys for batch in batches]) as pulled:
                return self._step_through(batches, pulled)
        return self._step_through(batches, map(self._pull, batches))

    def _pull(self, batch: Minibatch) -> PulledRows:
        table, counting = self.table, self._settings.min_count > 1
        if counting:  # every occurrence counts, not every minibatch
            table.pull(batch.samples.keys)
        rows = table.pull(batch.keys, create=not counting)
        return rows, lambda gradients: table.push(batch.keys, gradients[:, : table.dim])

    def _step_through(self, batches: list[Minibatch], pulled: Iterator[PulledRows]) -> float:
        """Gives the summed loss, or NaN if training has diverged."""
        group, summed, logits = self._group, 0.0, []
        for batch, (rows, push) in zip(batches, pulled, strict=True):
            gradients, found, loss, slope = self._machine.gradients(
                rows, batch, float(self.bias[0]), self._settings.regularization
            )
            all_ranks, slope = group.all_reduce([loss, slope]) if group.size > 1 else (loss, slope)
            if not math.isfinite(all_ranks):
                return math.nan
            try:
                push(gradients)
            except UnfitGradientError:
                return math.nan
            self.bias[1] += slope**2
            rate = _BIAS_SHARE * self._settings.learning_rate
            self.bias[0] -= rate * slope / (math.sqrt(abs(self.bias[1])) + 1)
            summed += loss
            logits.append(found)
        labels = np.concatenate([batch.samples.labels for batch in batches]).astype(np.int64)
        places = (np.concatenate(logits) / _WIDEST_LOGIT).clip(-1, 1) * (_BINS / 2 - 1) + _BINS / 2
        counts = np.bincount(labels * _BINS + places.astype(np.int64), minlength=2 * _BINS)
        self._histogram += counts.reshape(2, _BINS)
        return summed

    def is_finite(self, threads: int | None) -> bool:
        return super().is_finite(threads) and self.table.local.is_finite()

    def score(self, epoch: int, loss: float) -> dict[str, float]:
        misses, clicks = self._group.all_reduce(self._histogram).astype(np.float64)
        pairs, ordered = misses.sum() * clicks.sum(), clicks @ (misses.cumsum() - misses / 2)
        scores = {"train_auc": float(ordered / pairs) if pairs else math.nan}
        self._histogram[:], self._digest = 0, 0
        if self._checksum is None:
            self._checksum = self._log_checksum(sum(self._checksums.values()))
        if (held_out := self._data.validation) is not None:
            chances = predicted(self.table, self._machine, float(self.bias[0]), held_out)
            for name, value in scores_of(*gathered(self._group, held_out.labels, chances)).items():
                scores[f"validation_{name}"] = value
            if scores["validation_logloss"] < self._best_loss:
                self._best_loss = scores["validation_logloss"]
                self._best = self.table.local.to_arrays()
        return scores

    def _log_checksum(self, checksum: int) -> int:
        """The whole log's checksum, from that of the rows that this rank trains on."""
        held_out = (self._data.validation or NO_SAMPLES).checksum()
        return sum(self._group.all_gather_json(checksum + held_out)) % 2**64

    def has_data_of(self, stored: Stored, history: History) -> bool:
        """Reads the log through, if the checkpoint's run had. `_epoch` checks a part of a pass."""
        data, group = self._data, self._group
        with stored.understood():
            size, checksum = (stored.meta["click"].get(name) for name in ("size", "checksum"))
        if group.all_reduce(None not in (size, data.size) and size != data.size, "max"):
            return False
        if not history:
            return True
        rows, summed = 0, 0
        with group.raise_on_all(), contextlib.closing(data.rest()) as rest:
            for samples in itertools.chain([data.head], rest):
                rows, summed = rows + len(samples), summed + samples.checksum()
        self._checksum = self._log_checksum(summed)
        if checksum is not None:
            return checksum == self._checksum
        # Saves of 0.1 have only a count of rows, which held-out ones make vary with the ranks.
        comparable = not group.total(data.validation is not None)
        return not comparable or group.total(rows) == history[-1]["samples"]

    def saved_bytes(self) -> tuple[int, int]:
        table, best = saved_bytes(self.table.local.partition), self._best.values()
        return table + sum(array.nbytes for array in best) + self._histogram.nbytes, table

    def return_to_best(self) -> None:
        """The loop does this for `arrays()`, but a table's size changes."""
        if self._best:
            self.table.local.load_arrays(self._best)

    def arrays(self) -> dict[str, Array]:
        return {"bias": self.bias}

    def write_arrays(self, writer: Writer, arrays: dict[str, Array], prefix: str) -> None:
        if self._group.rank == 0:
            super().write_arrays(writer, arrays, prefix)

    def save(self, writer: Writer) -> None:
        super().save(writer)
        self.table.local.write(writer)
        self.write_arrays(writer, {"histogram": self._group.all_reduce(self._histogram)}, "")
        for name, array in self._best.items():
            if name != "counters" or self._group.rank == 0:
                writer.array(f"best_table.{name}", array)
        writer.meta["click"] = {
            "digests": self._group.all_gather_json(self._digest),
            "size": self._data.size,
            "checksum": self._checksum,
            "best": list(self._best),
            "best_loss": self._best_loss if self._best else None,
        }

    def restore(self, stored: Stored) -> None:
        super().restore(stored)
        self.table.local.load(stored)
        with stored.understood():
            meta, group = stored.meta["click"], self._group
            self._best = {
                name: np.array(stored.array(f"best_table.{name}")) for name in meta["best"]
            }
            self._best_loss = float(meta["best_loss"]) if self._best else math.inf
            if len(meta["digests"]) == group.size:  # or else the epoch begins anew
                self._digest = int(meta["digests"][group.rank])
                histogram = stored.array("histogram", np.int64, (2, _BINS))
                self._histogram[:] = histogram if group.rank == 0 else 0
        if self._best and group.size > 1:  # each rank keeps its own part
            best = self._settings.new_table(group).local
            best.load_arrays(self._best)
            self._best = best.to_arrays()
