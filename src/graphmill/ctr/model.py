"""A trained click model: a table of features, a bias, and the layout of the log it learned from."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from graphmill import store
from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError
from graphmill.base.messages import warn
from graphmill.base.rng import rng_key
from graphmill.base.settings import takes
from graphmill.base.threads import checked_threads, ordered_map
from graphmill.ctr.columns import LogColumns, columns_named
from graphmill.ctr.features import ColumnKind, FeatureMaker
from graphmill.ctr.fm import FactorizationMachine, probabilities
from graphmill.ctr.log import ClickLog, open_click_source
from graphmill.ctr.rows import NO_SAMPLES, NO_VALUES, CodedChunk, PackedRows, Samples
from graphmill.ctr.scores import Diagnosis, calibration_of, importance_of, scores_of
from graphmill.distributed.save import distributed_save
from graphmill.io.layout import NoRowsError
from graphmill.io.options import ReadOptions
from graphmill.io.parts import listed, names_files
from graphmill.kernels import cpu
from graphmill.table.table import EmbeddingTable
from graphmill.training.model import Model, Record
from graphmill.training.shuffle import permutation

KIND = "click model"
# A few rows may well be all new; so many mean that the columns are not the model's.
_NO_ACCIDENT = 20
# The rows that calibration is measured on, and the cells for the columns' importance.
_CALIBRATION_ROWS, _IMPORTANCE_CELLS = 20_000, 1 << 17


class ClickModel(Model):
    """What `ClickTrainer.fit` returns, and `load` opens.

    Attributes:
        table: The `EmbeddingTable` of the features. Column 0 is a feature's weight, and the rest
            are its vector.
        bias: The constant term of the logit.
    """

    kind = KIND

    def __init__(
        self,
        table: EmbeddingTable,
        bias: float,
        machine: FactorizationMachine,
        columns: LogColumns,
        rows: int,
        record: Record,
    ) -> None:
        super().__init__(record)
        self.table, self.bias = table, bias
        self.machine, self.columns, self.rows = machine, columns, rows
        self.diagnosis = Diagnosis()

    @property
    def importance(self) -> dict[str, float]:
        """Permutation importance: how far the log loss rises when each column is shuffled."""
        return dict(self.diagnosis.importance)

    def __repr__(self) -> str:
        rank = self.machine.rank
        kind = f"factorisation machine of rank {rank}" if rank else "logistic regression"
        return f"<ClickModel: {kind}, {len(self.table):,} features>"

    @takes(ReadOptions, without=("columns",))
    def predict(self, data: Any, *, threads: int | None = None, **reading: Any) -> Array:
        """The chance of a click for each row of a file, DataFrame or dict of columns.

        With `skip_bad_rows=True`, a row that cannot be read keeps its place and gets NaN.
        """
        try:
            with self._open(data, ReadOptions(**reading), False, threads) as log:
                chances = self.labels_and_chances(log)[1]
        except NoRowsError:
            if names_files(data):  # which may have been cut short
                raise
            return NO_VALUES.copy()
        if log.label_mismatch and log.is_by_position:
            warn(f"{log.label_mismatch}. Check that its columns are in the order of training.")
        return log.with_skipped_rows(chances)

    @takes(ReadOptions, without=("columns",))
    def evaluate(
        self, test: Any, *, threads: int | None = None, **reading: Any
    ) -> dict[str, float]:
        """Scores held-out rows: `auc` and `logloss`, and the `mean_prediction`.

        Their share of clicks is the `base_rate`. Predicting that for every row would score
        `base_rate_auc` and `base_rate_logloss`.
        """
        with self._open(test, ReadOptions(**reading), True, threads) as log:
            scores = scores_of(*self.labels_and_chances(log))
        if not scores:
            raise InputError(f"{log.name} has no row with a weight above 0, so none can be scored.")
        return scores

    @contextlib.contextmanager
    def _open(
        self,
        data: Any,
        reading: ReadOptions,
        needs_labels: bool,
        threads: int | None,
        keep: Any = None,
    ) -> Iterator[ClickLog]:
        threads = checked_threads(threads) or self.table.local.settings.threads
        with open_click_source(data, reading, self.columns, threads, self.table.group) as source:
            carried = columns_named(source, keep)
            log = ClickLog(source, reading, self.columns, needs_labels, threads, carried)
            with contextlib.closing(log.chunks):
                yield log

    def chances_of(self, samples: Samples) -> Array:
        return _chances(self._logits_of(samples))

    def _logits_of(self, samples: Samples) -> Array:
        return self.machine.forward(self.table, samples, self.bias)[0]

    def labels_and_chances(self, log: ClickLog) -> tuple[Array, Array, Array]:
        """Of the rows that could be read, on all ranks; and their weights."""
        group, features = self.table.group, FeatureMaker(self.columns.rules)
        # In a group, asking the table would be one more exchange for each batch.
        recognised, unknown = group.size > 1, _UnknownColumns(self)

        def predict(samples: Samples) -> tuple[Array, Array, Array]:
            nonlocal recognised
            if not recognised and self.table.contains(samples.keys[:4096]).any():
                recognised = True
            return samples.labels, self._logits_of(samples), samples.weights

        pieces = [(NO_VALUES, NO_VALUES, NO_VALUES)]
        if group.size > 1:
            samples = (features(chunk.packed()) for chunk in log.chunks)
            pieces += map(predict, group.pad_to_longest(samples, NO_SAMPLES))
        else:
            chunks = map(unknown.watched, log.chunks)
            pieces += ordered_map(
                lambda each: predict(features(each.packed())), chunks, log.threads
            )
        log.finish(group)
        log.say(group, self.columns)
        if not recognised and log.rows >= _NO_ACCIDENT:
            warn(f"The model knows none of the features of {log.name}. Check its columns.")
        elif names := unknown.names():
            warn(
                f"The model knows none of the values that {log.name} has in {listed(names)}. "
                "Check that they are written as in training, capitals included."
            )
        labels, logits, weights = (
            group.all_gather(np.concatenate(each))[0] for each in zip(*pieces, strict=True)
        )
        # Only now, so that all ranks find a fault together.
        return labels, _chances(logits), weights

    def predict_file(
        self, source: Any, reading: ReadOptions, keep: Any = None
    ) -> tuple[Any, dict[str, float]]:
        """A row of prediction for each row of the file, after its columns in `keep`; and scores if
        it has labels."""
        import pyarrow as pa
        import pyarrow.compute as pc

        with self._open(source, reading, False, None, keep) as log:
            labels, chances, weights = self.labels_and_chances(log)
        scores, columns = scores_of(labels, chances, weights), {}
        if log.label_mismatch:  # the other rows may be no fair sample, such as all the misses
            scores = {}
            order = ", and give the columns in its order" * log.is_by_position
            warn(
                f"{log.label_mismatch}, so its predictions are not scored. For scores, write the "
                f"labels as in the training data{order}."
            )
        labels, chances = log.with_skipped_rows(labels), log.with_skipped_rows(chances)
        if (known := ~np.isnan(labels)).any():
            clicked = arrow.from_numbers((labels == 1).astype(np.int8))
            blanks = pa.nulls(len(labels), pa.int8())
            columns["label"] = pc.if_else(arrow.from_numbers(known), clicked, blanks)
        columns["prediction"] = arrow.from_numbers(chances)
        carried = {
            f"input_{name}" if name in columns else name: values
            for name, values in log.carried_columns().items()
        }
        return pa.table(carried | columns), scores

    def save(self, folder: store.Folder) -> None:
        """Saves to a folder that `graphmill.load` opens."""
        with distributed_save(self.table.group, folder, KIND) as writer:
            self.table.local.write(writer)
            writer.meta.update(
                self.record().meta(),
                bias=self.bias,
                machine=dataclasses.asdict(self.machine),
                columns=self.columns.stored(),
                diagnosis=self.diagnosis.stored(),
                rows=self.rows,
            )

    @classmethod
    def from_store(cls, stored: store.Stored, **table_settings: Any) -> Self:
        if table_settings.get("group") is not None or table_settings.get("device", "cpu") != "cpu":
            raise InputError("A click model predicts in one process, on the CPU. Load it plainly.")
        table, meta = EmbeddingTable.from_store(stored, **table_settings), stored.meta
        with stored.understood():
            terms = meta["machine"]
            linear, pairs = float(terms["linear"]), float(terms["pairs"])
            machine = FactorizationMachine(table.dim - 1, linear, pairs)
            columns, bias = LogColumns.from_stored(meta["columns"]), float(meta["bias"])
            if not math.isfinite(bias):
                raise ValueError
            model = cls(table, bias, machine, columns, int(meta["rows"]), Record.read(stored))
            if "diagnosis" in meta:
                model.diagnosis = Diagnosis.from_stored(meta["diagnosis"])
            return model

    def describe(self) -> dict[str, Any]:
        others: dict[str, ColumnKind] = {"date_columns": "time", "tag_columns": "tags"}
        others |= {"text_columns": "words", "unused_columns": "unused"}
        found = {name: list(self.columns.of_kind(kind)) for name, kind in others.items()}
        return {
            "features": len(self.table),
            "rows": self.rows,
            "numeric_columns": list(self.columns.numeric),
            "categorical_columns": list(self.columns.categorical),
            **{name: columns for name, columns in found.items() if columns},
            "settings": self.settings,
            "scores": self.scores,
        }


class _UnknownColumns:
    """Finds the categories that had few values in training, and have only others in a log."""

    def __init__(self, model: ClickModel) -> None:
        self._table, self._rules = model.table, model.columns.rules
        # The filled cells so far, of the columns in which none was known.
        self._cells = {at: 0 for at, rule in enumerate(self._rules) if rule.has_few_values}

    def watched(self, chunk: CodedChunk) -> CodedChunk:
        for at in list(self._cells):
            codes = chunk.codes[at, chunk.kept]
            codes = codes[codes != cpu.click_cells.MISSING]
            self._cells[at] += len(codes)
            if len(codes) and self._table.contains(self._rules[at].keys_of(np.unique(codes))).any():
                del self._cells[at]
        return chunk

    def names(self) -> list[str]:
        return [self._rules[at].name for at, cells in self._cells.items() if cells >= _NO_ACCIDENT]


def _chances(logits: Array) -> Array:
    if np.isnan(logits).any():
        raise InputError("Some feature values are too large to multiply. Scale them to about 1.")
    return probabilities(logits)


def diagnosed(
    model: ClickModel, rows: PackedRows, said: str, negative_rate: float, seed: int
) -> Diagnosis:
    """`rows` are the same on all ranks. Those without a click stand for the ones left out too."""
    rows = rows.take(permutation(rng_key(seed, "diagnosis"), len(rows))[:_CALIBRATION_ROWS])
    rules = model.columns.rules
    samples = FeatureMaker(rules)(rows)
    labels, chances = samples.labels, model.chances_of(samples)
    weights = samples.weights / np.where(labels > 0, 1.0, negative_rate)
    some, importance = slice(max(_IMPORTANCE_CELLS // max(len(rules), 1), 500)), {}
    if rules and weights[some].any():
        machine = model.table, model.machine, model.bias
        importance = importance_of(*machine, rules, rows.take(some), weights[some])
    scores, calibration = (
        scores_of(labels, chances, weights),
        calibration_of(labels, chances, weights),
    )
    return Diagnosis(f"{len(rows):,} {said} rows", scores, calibration, importance)
