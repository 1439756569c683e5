"""Learns the chance of a click from a log, by logistic regression or a factorisation machine."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

from graphmill import store
from graphmill.base.errors import InputError, option
from graphmill.base.messages import log as logger
from graphmill.base.messages import warn
from graphmill.ctr.columns import ClickReadOptions, LogColumns
from graphmill.ctr.data import kept_log
from graphmill.ctr.log import ClickLog, open_click_source
from graphmill.ctr.model import ClickModel
from graphmill.ctr.run import ClickRun, SavedPlan, columns_to_learn
from graphmill.ctr.scores import scores_of
from graphmill.ctr.settings import ClickSettings
from graphmill.distributed.group import Group
from graphmill.io.reader import Source
from graphmill.training.model import History
from graphmill.training.trainer import FitRequest, Trainer


@dataclass(frozen=True, kw_only=True)
class ClickTrainer(ClickSettings, Trainer[ClickModel]):
    """Learns the probability of a click, or of any binary label, from a log of any length.

    The model is a factorisation machine or logistic regression, held in an `EmbeddingTable` with a
    row for each feature. `fit` takes a file, folder, glob, DataFrame or dict of columns, and
    returns a `ClickModel`.

    >>> log = {"site": ["news", "shop"] * 50, "clicked": [0, 1] * 50}
    >>> model = gm.ClickTrainer(method="lr").fit(log)
    >>> model.predict({"site": ["shop", "news"]}).round().tolist()
    [1.0, 0.0]
    """

    model_type = ClickModel
    read_options = ClickReadOptions
    fit_lacks = ("columns",)

    def score(self, test: Any, y: None = None) -> float:
        """Minus the log loss of `model_` on `test`, which holds its labels. `y` must be None."""
        return -self.evaluated(test, y)["logloss"]

    def train(self, request: FitRequest[ClickModel]) -> "ClickShard":
        reading = ClickReadOptions(**request.read_options)
        older, group = request.init, request.group
        if self.method == "lr" and self.regularization is not None:
            # Not refused, since one grid search may cover both methods.
            logger.info(f"{option('regularization')} has no effect with {option('method', 'lr')}.")
        with contextlib.ExitStack() as stack:

            def open_log(data: Any, known: LogColumns | None) -> Source:
                opening = open_click_source(data, reading, known, self.threads, group)
                return stack.enter_context(opening)

            def read(source: Source, columns: LogColumns) -> ClickLog:
                log = ClickLog(source, reading, columns, True, self.threads)
                stack.callback(log.chunks.close)
                return log

            with group.raise_on_all():
                if older:
                    self._refuse_other_shape(older)
                saved = SavedPlan.of(request)
                source = open_log(request.data, older.columns if older else None)
                log = read(source, columns_to_learn(source, reading, older, saved))
                # Opened now, so that a wrong file shows before the training.
                if (test := request.test) is not None:
                    test = open_log(test, log.columns)
            with kept_log(log, self, group) as kept:
                run = ClickRun(self, request, log, kept, saved)
                with group.raise_on_all():
                    if test is not None:
                        test = read(test, run.columns)
                        test.check_first_labels()
                model = run.train()
            if test is not None:
                _score(model, test, group)
        _compare_with_base_rate(model)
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


def _score(model: ClickModel, test: ClickLog, group: Group) -> None:
    try:
        scores = scores_of(*model.labels_and_chances(test))
    except InputError as error:
        # A bad row deep in the test file must not cost the model. Every rank gets the error.
        if group.rank == 0:
            warn(f"The model is trained, but the test was not scored. {error}")
        return
    names = ("auc", "logloss", "base_rate_logloss")
    model.scores |= {f"test_{name}": scores[name] for name in names if name in scores}


def _compare_with_base_rate(model: ClickModel) -> None:
    rows = "test" if "test_logloss" in model.scores else "validation"
    loss, base = (model.scores.get(f"{rows}_{name}") for name in ("logloss", "base_rate_logloss"))
    has_both_labels = not math.isnan(model.scores.get(f"{rows}_auc", math.nan))
    if has_both_labels and loss is not None and base is not None and loss >= base:
        logger.info(
            f"The model is no better than the base rate on the {rows} rows: its log loss is "
            f"{loss:.4f}, against {base:.4f}."
        )
