"""A trained click model: a table of features, a bias, and the layout of the log it learned from."""

import dataclasses
import math
from typing import Any, Self

import numpy as np

from graphmill import store
from graphmill.base import arrow
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError
from graphmill.base.messages import warn
from graphmill.base.settings import takes
from graphmill.base.threads import checked_threads, ordered_map, spans
from graphmill.ctr.columns import LogColumns
from graphmill.ctr.fm import FactorizationMachine, Minibatch, probabilities
from graphmill.ctr.log import NO_SAMPLES, ClickLog, Labels, Samples, open_log
from graphmill.distributed.group import Group
from graphmill.distributed.save import distributed_save
from graphmill.io.options import ReadOptions
from graphmill.scoring.metrics import auc, log_loss
from graphmill.table.table import EmbeddingTable
from graphmill.training.model import Model, Record

KIND = "click model"
# A few rows may well be all new; so many mean that the columns are not the model's.
_NO_ACCIDENT = 20
_FEATURES_AT_ONCE = 1 << 14


def predicted(
    table: EmbeddingTable, machine: FactorizationMachine, bias: float, samples: Samples
) -> Array:
    """Each sample's chance of a click. A feature that has no row adds nothing."""
    size = max(1, _FEATURES_AT_ONCE * len(samples) // max(len(samples.keys), 1))
    logits = [np.empty(0, np.float32)]
    for span in table.group.pad_to_longest(spans(len(samples), size), (0, 0)):
        batch = Minibatch.of(samples.cut(*span))
        logits.append(machine.logits(table.pull(batch.keys, create=False), batch, bias))
    found = np.concatenate(logits)
    if np.isnan(found).any():
        raise InputError("Some feature values are too large to multiply. Scale them to about 1.")
    return probabilities(found)


def gathered(group: Group, labels: Array, chances: Array) -> tuple[Array, Array]:
    return group.all_gather(labels)[0], group.all_gather(chances)[0]


def scores_of(labels: Array, chances: Array) -> dict[str, float]:
    """AUC and log loss over the rows that have labels. AUC is NaN unless both labels occur."""
    known = ~np.isnan(labels)
    labels, chances = labels[known], chances[known]
    if not len(labels):
        return {}
    return {"auc": auc(labels, chances), "logloss": log_loss(labels, chances)}


class ClickModel(Model):
    """What `ClickTrainer.fit` returns. Column 0 of `table` holds weights, the rest vectors."""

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

    def __repr__(self) -> str:
        rank = self.machine.rank
        kind = f"factorisation machine of rank {rank}" if rank else "logistic regression"
        return f"<ClickModel: {kind}, {len(self.table):,} features>"

    @takes(ReadOptions, without=("columns",))
    def predict(self, data: Any, *, threads: int | None = None, **reading: Any) -> Array:
        """The chance of a click for each row of a file, DataFrame or dict of columns.

        With `skip_bad_rows=True`, a row that cannot be read keeps its place and gets NaN.
        """
        return self._read(data, ReadOptions(**reading), "optional", threads)[1]

    @takes(ReadOptions, without=("columns",))
    def evaluate(
        self, test: Any, *, threads: int | None = None, **reading: Any
    ) -> dict[str, float]:
        """Scores held-out rows: `auc` and `logloss`."""
        return scores_of(*self._read(test, ReadOptions(**reading), "needed", threads))

    def _read(
        self, source: Any, reading: ReadOptions, labels: Labels, threads: int | None
    ) -> tuple[Array, Array]:
        """The label and the chance of every row. NaN stands for either one that is missing."""
        threads = checked_threads(threads) or self.table.local.settings.threads
        with open_log(source, reading, self.columns, labels, threads, self.table.group) as log:
            found, chances = self.labels_and_chances(log)
        return log.with_skipped_rows(found), log.with_skipped_rows(chances)

    def labels_and_chances(self, log: ClickLog) -> tuple[Array, Array]:
        """Of the rows that could be read, on all ranks."""
        group = self.table.group
        # In a group, asking the table would be one more exchange for each batch.
        recognised = group.size > 1

        def predict(samples: Samples) -> tuple[Array, Array]:
            nonlocal recognised
            if not recognised and self.table.contains(samples.keys[:4096]).any():
                recognised = True
            return samples.labels, predicted(self.table, self.machine, self.bias, samples)

        pieces = [(NO_SAMPLES.labels, NO_SAMPLES.labels)]
        if group.size > 1:
            pieces += map(predict, group.pad_to_longest(log.samples, NO_SAMPLES))
        else:
            pieces += ordered_map(predict, log.samples, log.threads)
        log.say(group)
        if not recognised and log.rows >= _NO_ACCIDENT:
            warn(f"The model knows none of the features of {log.name}. Check its columns.")
        return gathered(group, *map(np.concatenate, zip(*pieces, strict=True)))

    def predict_file(self, source: Any, reading: ReadOptions) -> tuple[Any, dict[str, float]]:
        """A row of prediction for each row of the file, and scores if it has labels."""
        import pyarrow as pa
        import pyarrow.compute as pc

        labels, chances = self._read(source, reading, "optional", None)
        columns = {"prediction": arrow.from_numbers(chances)}
        if (known := ~np.isnan(labels)).any():
            clicked = arrow.from_numbers((labels == 1).astype(np.int8))
            blanks = pa.nulls(len(labels), pa.int8())
            columns = {"label": pc.if_else(arrow.from_numbers(known), clicked, blanks), **columns}
        return pa.table(columns), scores_of(labels, chances)

    def save(self, folder: store.Folder) -> None:
        """Saves to a folder that `graphmill.load` opens."""
        with distributed_save(self.table.group, folder, KIND) as writer:
            self.table.local.write(writer)
            writer.meta.update(
                self.record().meta(),
                bias=self.bias,
                machine=dataclasses.asdict(self.machine),
                columns=dataclasses.asdict(self.columns),
                rows=self.rows,
            )

    @classmethod
    def from_store(cls, stored: store.Stored, **table_settings: Any) -> Self:
        if table_settings.get("group") is not None or table_settings.get("device", "cpu") != "cpu":
            raise InputError("A click model predicts in one process, on the CPU. Load it plainly.")
        table, meta = EmbeddingTable.from_store(stored, **table_settings), stored.meta
        with stored.understood():
            terms, layout = meta["machine"], meta["columns"]
            linear, pairs = float(terms["linear"]), float(terms["pairs"])
            machine = FactorizationMachine(table.dim - 1, linear, pairs)
            names, numeric, categorical = (
                tuple(map(str, layout[part])) for part in ("names", "numeric", "categorical")
            )
            columns = LogColumns(names, str(layout["label"]), numeric, categorical, layout["named"])
            features, bias = {*numeric, *categorical}, float(meta["bias"])
            if features - set(names) or bool(features) != bool(names) or not math.isfinite(bias):
                raise ValueError
            return cls(table, bias, machine, columns, int(meta["rows"]), Record.read(stored))

    def describe(self) -> dict[str, Any]:
        return {
            "features": len(self.table),
            "rows": self.rows,
            "numeric_columns": list(self.columns.numeric),
            "categorical_columns": list(self.columns.categorical),
            "settings": self.settings,
            "scores": self.scores,
        }
