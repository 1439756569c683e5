"""Learns the chance of a click from a log, by logistic regression or a factorisation machine."""

import contextlib
import dataclasses
import math
import os
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, overload

import numpy as np

from graphmill.base.errors import InputError, option
from graphmill.base.messages import warn
from graphmill.base.settings import MAX_DIM, setting
from graphmill.cluster.group import Group
from graphmill.io import store
from graphmill.table.click_columns import ClickReading, Columns
from graphmill.table.click_job import ClickJob, Data, permutation
from graphmill.table.click_log import ClickLog, Samples, open_log, read_ahead
from graphmill.table.click_model import ClickModel, scores_of
from graphmill.table.machine import Machine
from graphmill.table.optimizers import Adagrad
from graphmill.table.table import EmbeddingTable
from graphmill.table.together import total
from graphmill.training.loop import train
from graphmill.training.model import History, Record
from graphmill.training.trainer import Trainer

Init = ClickModel | store.Folder | None
# A log of up to this many features, in all, is kept in memory, and can afford many passes.
_IN_MEMORY = 1 << 22
_MOST_EPOCHS = 30
# With the weight, these fill whole cache lines.
_SHORT_LOG_RANK, _LONG_LOG_RANK = 31, 15
_LEAST_HELD_OUT, _MOST_HELD_OUT = 20, 2500


@dataclass(frozen=True, kw_only=True)
class ClickTrainer(Trainer):
    """Streams a log through an `EmbeddingTable` with a row for each feature.

    >>> log = {"site": ["news", "shop"] * 50, "clicked": [0, 1] * 50}
    >>> model = gm.ClickTrainer(method="lr").fit(log)
    >>> model.predict({"site": ["shop", "news"]}).round().tolist()
    [1.0, 0.0]
    """

    _distributed: ClassVar[bool] = True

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

        `reading` takes label, ignore, numeric, categorical and the reader's options. `test` is only
        scored. `checkpoint` names a folder to save progress to, and `resume` goes on from there.
        `init` is a model, or its folder, to start from. In a group, every rank gives the same
        arguments and gets the whole model; with `save_to` the model is saved instead, without any
        rank holding it, and the history is returned.
        """
        model = self._fit(data, test, checkpoint, resume, init, ClickReading(**reading), save_to)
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
        reading: ClickReading,
        save_to: store.Folder | None = None,
    ) -> ClickModel:
        """In a group, the model's table stays spread over the ranks."""
        group, testing = Group._of(self.group), None
        older = self._begin(ClickModel, checkpoint, resume, init, save_to)
        columns = older._columns if older else None
        with contextlib.ExitStack() as stack:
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
            data = self._data(log, reading, opened, group)
            model = self._train(data, opened, older, checkpoint, resume)
            if data.rest:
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

    def _data(self, source: Any, reading: ClickReading, log: ClickLog, group: Group) -> Data:
        with group._together():
            head, first_rest = read_ahead(log.samples, _IN_MEMORY)
        rows, clicks = total(group, len(head)), total(group, int(np.count_nonzero(head.labels)))
        cells = rows + total(group, len(head.keys))
        is_long = total(group, first_rest is not None) > 0 or cells > _IN_MEMORY
        # Of a long log only the start is known yet; the job checks the rest as it resumes.
        known = (log.first_rows, _size_of(source)) if is_long else (rows, _digest(head, group))
        identity = f"{zlib.crc32(ascii((log.columns, known)).encode()):08x}"
        reopen = False
        if not is_long:
            log.say(group)
            if clicks in (0, rows):
                warn(
                    f"Every label in {log.name} is {int(clicks > 0)}, so there is little to learn."
                )
        elif (self.epochs or 1) > 1 and _is_read_once(source):
            raise InputError(
                f"{log.name} is too long to keep in memory, and can be read only once. "
                f"Use {option('epochs', 1)}, or save it to a file."
            )

        def rest() -> Generator[Samples, None, None]:
            nonlocal reopen
            if not reopen:
                reopen = True
                yield from first_rest or ()
                return
            with open_log(source, reading, log.columns, "needed", self.threads, group) as again:
                yield from read_ahead(again.samples, _IN_MEMORY)[1] or ()

        validation = None
        if total(group, held := self._rows_to_hold_out(rows, is_long) * len(head) // rows):
            order = permutation(len(head), self.seed, "validation")
            head, validation = head.take(order[held:]), head.take(order[:held])
            identity += " less some rows"
        elif self.validation:
            raise InputError(
                f"{option('validation', self.validation)} holds out none of these {rows:,} rows. "
                "Raise it, or leave it out."
            )
        return Data(head, rest if is_long else None, validation, identity)

    def _rows_to_hold_out(self, rows: int, is_long: bool) -> int:
        if self.validation is not None:
            return int(rows * self.validation)
        if self.epochs is not None or is_long or rows // 10 < _LEAST_HELD_OUT:
            return 0
        return min(rows // 10, _MOST_HELD_OUT)

    def _train(
        self,
        data: Data,
        log: ClickLog,
        older: ClickModel | None,
        checkpoint: store.Folder | None,
        resume: bool,
    ) -> ClickModel:
        usual = older.table.dim - 1 if older else _LONG_LOG_RANK if data.rest else _SHORT_LOG_RANK
        settled = dataclasses.replace(
            self,
            epochs=self.epochs or (1 if data.rest else _MOST_EPOCHS),
            rank=self.rank or usual if self.method == "fm" else None,
        )
        table, head = settled._new_table(self.group), data.head
        group = table._group
        if older is None:
            machine, rows = Machine.sized_for(head, table.dim - 1, group), total(group, len(head))
            clicks = total(group, int(np.count_nonzero(head.labels)))
            bias = math.log((clicks + 1) / (rows - clicks + 1))
        else:
            machine, bias = older._machine, older.bias
            # A checkpoint's rows mean something only under the scales that they were trained with.
            data = dataclasses.replace(data, fingerprint=f"{data.fingerprint} {machine}")
            for block in older.table.items():
                keys, values = (each[group.rank :: group.size] for each in block)
                table.assign(keys, values, older.table.state(keys))
        held = 0 if data.validation is None else total(group, len(data.validation))
        with contextlib.closing(ClickJob(settled, data, machine, table, bias)) as job:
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


def _digest(samples: Samples, group: Group) -> int:
    """A sum over all features, so that it is the same however the rows are shared out."""
    labels = np.repeat(samples.labels.astype(np.uint64), np.diff(samples.offsets))
    bits = (samples.keys + 1) * (2 * labels + 1)
    if len(samples.values):
        bits *= samples.values.view(np.uint32) | 1
    return sum(group._gather_json(int(bits.sum()))) % 2**64


def _size_of(source: Any) -> int | None:
    is_file = isinstance(source, str | os.PathLike) and Path(source).is_file()
    return Path(source).stat().st_size if is_file else None


def _is_read_once(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return hasattr(source, "read") or isinstance(source, Iterator)
    return os.fspath(source) == "-" or Path(source).is_fifo() or Path(source).is_char_device()
