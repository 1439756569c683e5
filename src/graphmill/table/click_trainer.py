"""Learns the chance of a click from a log, by logistic regression or a factorisation machine."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal, overload

import numpy as np

from graphmill.base.errors import InputError, option
from graphmill.base.messages import warn
from graphmill.base.settings import MAX_DIM, setting, takes
from graphmill.cluster.group import Group
from graphmill.io import store
from graphmill.table.click_columns import ClickReading, Columns
from graphmill.table.click_inputs import Inputs, read_inputs
from graphmill.table.click_job import ClickJob
from graphmill.table.click_log import ClickLog, open_log
from graphmill.table.click_model import ClickModel, scores_of
from graphmill.table.machine import Machine
from graphmill.table.optimizers import Adagrad
from graphmill.table.table import EmbeddingTable
from graphmill.table.together import total
from graphmill.training.checkpoints import claimed
from graphmill.training.loop import train
from graphmill.training.model import History, Record
from graphmill.training.trainer import Trainer

Init = ClickModel | store.Folder | None
_MOST_EPOCHS = 30
# With the weight, these fill whole cache lines.
_SHORT_LOG_RANK, _LONG_LOG_RANK = 31, 15


@dataclass(frozen=True, kw_only=True)
class ClickTrainer(Trainer):
    """Streams a log through an `EmbeddingTable` with a row for each feature.

    >>> log = {"site": ["news", "shop"] * 50, "clicked": [0, 1] * 50}
    >>> model = gm.ClickTrainer(method="lr").fit(log)
    >>> model.predict({"site": ["shop", "news"]}).round().tolist()
    [1.0, 0.0]
    """

    method: Literal["fm", "lr"] = setting("fm", "Factorisation machine, or logistic regression.")
    rank: int | None = setting(
        None,
        "Length of a feature's vector (fm). By default 31 for a short log, and 15 for a long one, "
        "whose many features must fit in memory.",
        at_least=1,
        at_most=MAX_DIM - 1,
    )
    epochs: int | None = setting(  # type: ignore[assignment]
        None,
        "Passes over the log. By default a long log gets one, and a short one up to 30, stopping "
        "when held-out rows stop improving.",
        at_least=1,
    )
    learning_rate: float = setting(0.3, "Adagrad's step.", above=0, at_most=1e9)
    regularization: float = setting(
        0.03, "L2 penalty on a vector, each time it is used (fm).", at_least=0, at_most=1e9
    )
    batch_size: int = setting(256, "Rows in a step.", at_least=1, at_most=1 << 20)
    validation: float | None = setting(
        None,
        "Share of the first rows to hold out for early stopping; 0 for none. By default a tenth, "
        "up to 2,500 rows, of a short log whose epochs are not given.",
        at_least=0,
        at_most=0.5,
    )
    min_count: int = setting(
        1, "Ignore a feature until it has been met this often.", at_least=1, at_most=2**31
    )
    max_memory: int | str | None = setting(
        None, "Forget the least recent features beyond this size, such as 8G."
    )
    deterministic: bool = setting(
        True, "Every run is, at any thread count.", stored=False, on_command_line=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method == "lr" and self.rank is not None:
            raise InputError(
                f"{option('rank')} does not apply to {option('method', 'lr')}. Leave it out."
            )
        self._new_table(None)  # checks the settings that it is given

    def _new_table(self, group: Any) -> EmbeddingTable:
        # The large epsilon keeps a feature's first step in proportion to its gradient.
        return EmbeddingTable(
            (self.rank or 1) + 1 if self.method == "fm" else 1,
            Adagrad(self.learning_rate, epsilon=1.0),
            initial_scale=0.05 if self.method == "fm" else 0.0,
            seed=self.seed,
            threads=self.threads,
            min_count=self.min_count,
            max_memory=self.max_memory,
            group=group,
        )

    @overload
    def fit(
        self,
        data: Any,
        test: Any = ...,
        checkpoint: store.Folder | None = ...,
        resume: bool = ...,
        init: Init = ...,
        *,
        save_to: store.Folder,
        **reading: Any,
    ) -> History: ...

    @overload
    def fit(
        self,
        data: Any,
        test: Any = ...,
        checkpoint: store.Folder | None = ...,
        resume: bool = ...,
        init: Init = ...,
        *,
        save_to: None = ...,
        **reading: Any,
    ) -> ClickModel: ...

    @takes(ClickReading, without=("columns",))
    def fit(
        self,
        data: Any,
        test: Any = None,
        checkpoint: store.Folder | None = None,
        resume: bool = False,
        init: Init = None,
        *,
        save_to: store.Folder | None = None,
        **reading: Any,
    ) -> ClickModel | History:
        """Trains a click model on a file, folder, glob, DataFrame or dict of columns.

        `test` is only scored. `checkpoint` names a folder to save progress to, and `resume` goes on
        from there. `init` is a model, or its folder, to start from. In a group, every rank gives
        the same arguments and gets the whole model; with `save_to` the model is saved instead,
        without any rank holding it, and the history is returned.
        """
        model = self._fit(data, test, checkpoint, resume, init, save_to, ClickReading(**reading))
        if save_to is not None:
            return model.history
        model.table = model.table._whole()
        return model

    def _fit(
        self,
        log: Any,
        test: Any,
        checkpoint: store.Folder | None,
        resume: bool,
        init: Init,
        save_to: store.Folder | None,
        reading: ClickReading,
    ) -> ClickModel:
        """In a group, the model's table stays spread over the ranks."""
        group, testing = Group._of(self.group), None
        older = self._begin(ClickModel, checkpoint, resume, init, save_to)
        columns = older._columns if older else None
        with claimed(checkpoint, resume, save_to, group), contextlib.ExitStack() as stack:
            with group._together():
                if older:
                    self._refuse_other_shape(older)
                opening = open_log(log, reading, columns, "needed", self.threads, group)
                opened = stack.enter_context(opening)
                if columns:
                    _refuse_other_columns(opened, reading, columns)
                if test is not None:  # opened now, so that a wrong file shows before the training
                    opening = open_log(test, reading, opened.columns, "needed", self.threads, group)
                    testing = stack.enter_context(opening)
            inputs = read_inputs(self, log, reading, opened)
            model = self._train(inputs, opened, older, checkpoint, resume)
            if inputs.rest:
                opened.say(group)
            if testing is not None:
                _score(model, testing, group)
            if save_to is not None:
                model.save(save_to)
        return model

    def _refuse_other_shape(self, older: ClickModel) -> None:
        rank = older._machine.rank
        method = "fm" if rank else "lr"
        if self.method != method or self.rank not in (None, rank):
            needed = option("method", method) + (f" {option('rank', rank)}" if rank else "")
            raise InputError(
                f"The model in {option('init')} was trained with {needed}. "
                "Use the same, or start without it."
            )

    def _train(
        self,
        inputs: Inputs,
        log: ClickLog,
        older: ClickModel | None,
        checkpoint: store.Folder | None,
        resume: bool,
    ) -> ClickModel:
        rank = _LONG_LOG_RANK if inputs.rest else _SHORT_LOG_RANK
        rank = older._machine.rank if older else self.rank or rank
        settled = dataclasses.replace(
            self,
            epochs=self.epochs or (1 if inputs.rest else _MOST_EPOCHS),
            rank=rank if self.method == "fm" else None,
        )
        table, head = settled._new_table(self.group), inputs.head
        group = table._group
        if older is None:
            machine, rows = Machine.sized_for(head, table.dim - 1, group), total(group, len(head))
            clicks = total(group, int(np.count_nonzero(head.labels)))
            bias = math.log((clicks + 1) / (rows - clicks + 1))
        else:
            machine, bias = older._machine, older.bias
            # A checkpoint's rows mean something only under the scales that they were trained with.
            inputs = dataclasses.replace(inputs, fingerprint=f"{inputs.fingerprint} {machine}")
            for block in older.table.items():
                keys, values = (each[group.rank :: group.size] for each in block)
                table.assign(keys, values, older.table.state(keys))
        held = 0 if inputs.validation is None else total(group, len(inputs.validation))
        with contextlib.closing(ClickJob(settled, inputs, machine, table, bias)) as job:
            history = train(settled, job, checkpoint, resume)
        job.return_to_best()
        rows = history[-1]["samples"] + held
        record = Record(history, settled._stored(), _best_scores(history))
        return ClickModel(job.table, float(job.bias[0]), machine, log.columns, rows, record)


def _refuse_other_columns(log: ClickLog, reading: ClickReading, older: Columns) -> None:
    features = (reading.ignore, reading.numeric, reading.categorical) != (None, None, None)
    if features or reading.label is not None:
        asked = Columns.of(log._table, reading)
        kinds = [(set(each.numeric), set(each.categorical)) for each in (asked, older)]
        if asked.label != older.label or (features and kinds[0] != kinds[1]):
            raise InputError(
                f"The model in {option('init')} has its own label and features, and these differ. "
                "Leave those options out, or start without it."
            )


def _score(model: ClickModel, test: ClickLog, group: Group) -> None:
    try:
        scores = scores_of(*model._labels_and_chances(test))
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
