"""Learns the chance of a click from a log, by logistic regression or a factorisation machine."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from graphmill import store
from graphmill.base.errors import InputError, option
from graphmill.base.messages import warn
from graphmill.ctr.columns import ClickReadOptions, LogColumns
from graphmill.ctr.data import ClickData, read_data
from graphmill.ctr.fm import FactorizationMachine
from graphmill.ctr.job import ClickJob
from graphmill.ctr.log import ClickLog, open_log
from graphmill.ctr.model import ClickModel, scores_of
from graphmill.ctr.settings import ClickSettings
from graphmill.distributed.group import Group
from graphmill.training.loop import run_job
from graphmill.training.model import History, Record
from graphmill.training.trainer import FitRequest, Trainer

_MOST_EPOCHS = 30
# With the weight, these fill whole cache lines.
_SHORT_LOG_RANK, _LONG_LOG_RANK = 31, 15


@dataclass(frozen=True, kw_only=True)
class ClickTrainer(ClickSettings, Trainer[ClickModel]):
    """Streams a log through an `EmbeddingTable` with a row for each feature.

    `fit` takes a file, folder, glob, DataFrame or dict of columns.

    >>> log = {"site": ["news", "shop"] * 50, "clicked": [0, 1] * 50}
    >>> model = gm.ClickTrainer(method="lr").fit(log)
    >>> model.predict({"site": ["shop", "news"]}).round().tolist()
    [1.0, 0.0]
    """

    model_type = ClickModel
    read_options = ClickReadOptions
    fit_lacks = ("columns",)

    def train(self, request: FitRequest[ClickModel]) -> "ClickShard":
        log, test, older, group = request.data, request.test, request.init, request.group
        reading, testing = ClickReadOptions(**request.read_options), None
        columns = older.columns if older else None
        with contextlib.ExitStack() as stack:
            with group.raise_on_all():
                if older:
                    self._refuse_other_shape(older)
                opening = open_log(log, reading, columns, "needed", self.threads, group)
                opened = stack.enter_context(opening)
                if columns:
                    _refuse_other_columns(opened, reading, columns)
                if test is not None:  # opened now, so that a wrong file shows before the training
                    opening = open_log(test, reading, opened.columns, "needed", self.threads, group)
                    testing = stack.enter_context(opening)
            data = read_data(self, log, reading, opened)
            model = self._train(request, data, opened)
            if data.is_long:
                opened.say(group)
            if testing is not None:
                _score(model, testing, group)
        return ClickShard(model)

    def _refuse_other_shape(self, older: ClickModel) -> None:
        rank = older.machine.rank
        method = "fm" if rank else "lr"
        if self.method != method or self.rank not in (None, rank):
            needed = option("method", method) + (f" {option('rank', rank)}" if rank else "")
            raise InputError(
                f"The model in {option('init')} was trained with {needed}. "
                "Use the same, or start without it."
            )

    def _train(self, request: FitRequest[ClickModel], data: ClickData, log: ClickLog) -> ClickModel:
        older = request.init
        rank = _LONG_LOG_RANK if data.is_long else _SHORT_LOG_RANK
        rank = older.machine.rank if older else self.rank or rank
        settled = dataclasses.replace(
            self,
            epochs=self.epochs or (1 if data.is_long else _MOST_EPOCHS),
            rank=rank if self.method == "fm" else None,
        )
        table, head = settled.new_table(self.group), data.head
        group = table.group
        if older is None:
            machine = FactorizationMachine.sized_for(head, table.dim - 1, group)
            rows = group.total(len(head))
            clicks = group.total(int(np.count_nonzero(head.labels)))
            bias = math.log((clicks + 1) / (rows - clicks + 1))
        else:
            machine, bias = older.machine, older.bias
            # A checkpoint's rows mean something only under the scales that they were trained with.
            fingerprint = f"{data.fingerprint} {machine.fingerprint()}"
            data = dataclasses.replace(data, fingerprint=fingerprint)
            for block in older.table.items():
                keys, values = (each[group.rank :: group.size] for each in block)
                table.assign(keys, values, older.table.state(keys))
        held = 0 if data.validation is None else group.total(len(data.validation))
        with contextlib.closing(ClickJob(settled, data, machine, table, bias)) as job:
            history = run_job(settled, job, request.checkpoint, request.resume)
        job.return_to_best()
        rows = history[-1]["samples"] + held
        record = Record(history, settled.stored_values(), _best_scores(history))
        return ClickModel(job.table, float(job.bias[0]), machine, log.columns, rows, record)


@dataclass(frozen=True)
class ClickShard:
    """In a group, the table of `own` is still sharded over the ranks."""

    own: ClickModel

    @property
    def history(self) -> History:
        return self.own.history

    def gather(self) -> ClickModel:
        self.own.table = self.own.table.all_gather()
        return self.own

    def save(self, folder: store.Folder) -> None:
        self.own.save(folder)


def _refuse_other_columns(log: ClickLog, reading: ClickReadOptions, older: LogColumns) -> None:
    features = (reading.ignore, reading.numeric, reading.categorical) != (None, None, None)
    if features or reading.label is not None:
        asked = LogColumns.of(log.source, reading)
        kinds = [(set(each.numeric), set(each.categorical)) for each in (asked, older)]
        if asked.label != older.label or (features and kinds[0] != kinds[1]):
            raise InputError(
                f"The model in {option('init')} has its own label and features, and these differ. "
                "Leave those options out, or start without it."
            )


def _score(model: ClickModel, test: ClickLog, group: Group) -> None:
    try:
        scores = scores_of(*model.labels_and_chances(test))
    except InputError as error:
        if group.size > 1:
            raise
        # A bad row deep in the test file must not cost the model.
        warn(f"The model is trained, but the test was not scored. {error}")
        return
    model.scores |= {f"test_{name}": value for name, value in scores.items()}


def _best_scores(history: History) -> dict[str, float]:
    best = min(history, key=lambda epoch: epoch.get("validation_logloss", -epoch["epoch"]))
    names = ("train_auc", "validation_auc", "validation_logloss")
    return {"train_logloss": best["loss"], **{name: best[name] for name in names if name in best}}
