"""Learns the chance of a click from a log, by logistic regression or a factorisation machine."""

import contextlib
import dataclasses
import math
import os
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from graphmill.base.arrays import fingerprint
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import warn
from graphmill.base.settings import MAX_DIM, setting
from graphmill.io import store
from graphmill.table.click_columns import ClickReading
from graphmill.table.click_job import ClickJob, Data, Steps, permutation
from graphmill.table.click_log import ClickLog, Samples, open_log, read_ahead
from graphmill.table.click_model import KIND, ClickModel, scores_of
from graphmill.table.machine import Machine
from graphmill.table.optimizers import Adagrad
from graphmill.table.table import EmbeddingTable
from graphmill.training.job import History, Trainer
from graphmill.training.loop import train

__all__ = ["ClickModel", "ClickTrainer"]

# A log of up to this many features, in all, is kept in memory, and can afford many passes.
_IN_MEMORY = 1 << 22
_MOST_EPOCHS = 30
_LEAST_HELD_OUT, _MOST_HELD_OUT = 20, 2500


@dataclass(frozen=True, kw_only=True)
class ClickTrainer(Trainer):
    """Streams a log through an `EmbeddingTable` with a row for each feature."""

    method: Literal["fm", "lr"] = setting("fm", "Factorisation machine, or logistic regression.")
    rank: int = setting(
        31,
        "Length of a feature's vector (fm). With its weight, multiples of 16 are fastest.",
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
        self._new_table()

    def _new_table(self) -> EmbeddingTable:
        # The large epsilon keeps a feature's first step in proportion to its gradient.
        return EmbeddingTable(
            self.rank + 1 if self.method == "fm" else 1,
            Adagrad(self.learning_rate, epsilon=1.0),
            initial_scale=0.05 if self.method == "fm" else 0.0,
            seed=self.seed,
            threads=self.threads,
            min_count=self.min_count,
            max_memory=self.max_memory,
        )

    def fit(
        self,
        log: Any,
        test: Any = None,
        checkpoint: store.Folder | None = None,
        resume: bool = False,
        init: ClickModel | store.Folder | None = None,
        **reading: Any,
    ) -> ClickModel:
        """Learns from a file, folder, glob, DataFrame or dict of columns; `test` is only scored.

        `reading` takes label, ignore, numeric, categorical and the reader's options.
        """
        options, start = ClickReading(**reading), self._start(init)
        with contextlib.ExitStack() as stack:
            columns = start._columns if start else None
            opened = stack.enter_context(open_log(log, options, columns, "needed", self.threads))
            # Opened now, so that a wrong file shows before the training.
            testing = None
            if test is not None:
                opening = open_log(test, options, opened.columns, "needed", self.threads)
                testing = stack.enter_context(opening)
            data = self._data(log, options, opened)
            model = self._train(data, opened, start, checkpoint, resume)
            if testing is not None:
                for name, value in scores_of(*model._labels_and_chances(testing)).items():
                    model.scores[f"test_{name}"] = value
        return model

    def _start(self, init: Any) -> ClickModel | None:
        if isinstance(init, str | os.PathLike):
            init = ClickModel._load(store.open_store(init, KIND))
        if init is not None and not isinstance(init, ClickModel):
            raise InputError(f"init is {quote(init)}, but must be a click model or its folder.")
        if init is not None and init.table.dim != self._new_table().dim:
            rank = init.table.dim - 1
            needed = (
                f"{option('method', 'fm')} {option('rank', rank)}"
                if rank
                else option("method", "lr")
            )
            raise InputError(f"The model to start from has {needed}. Ask for the same.")
        return init

    def _data(self, source: Any, reading: ClickReading, log: ClickLog) -> Data:
        head, first_rest = read_ahead(log.samples, _IN_MEMORY)
        described = f"{log.columns}{first_rest and _size_of(source)}".encode(errors="replace")
        identity = f"{fingerprint(*vars(head).values())}{zlib.crc32(described):08x}"
        is_long = first_rest is not None
        if not is_long:
            log.say()
            if head.labels.min() == head.labels.max():
                warn(
                    f"Every label in {log.name} is {head.labels[0]:g}, so there is little to learn."
                )
        elif (self.epochs or 1) > 1 and _is_read_once(source):
            raise InputError(
                f"{log.name} is too long to keep in memory, and can be read only once. "
                f"Use {option('epochs', 1)}, or save it to a file."
            )

        def rest() -> Generator[Samples, None, None]:
            nonlocal first_rest
            if first_rest is not None:
                pieces, first_rest = first_rest, None
                yield from pieces
                log.say()
                return
            with open_log(source, reading, log.columns, "needed", self.threads) as again:
                yield from read_ahead(again.samples, _IN_MEMORY)[1] or ()

        held = int(len(head) * (self.validation or 0))
        if self.validation is None and self.epochs is None and not is_long:
            held = min(len(head) // 10, _MOST_HELD_OUT) * (len(head) >= 10 * _LEAST_HELD_OUT)
        validation = None
        if held:
            order = permutation(len(head), self.seed, "validation")
            head, validation = head.take(order[held:]), head.take(order[:held])
        return Data(head, rest if is_long else None, validation, identity)

    def _train(
        self,
        data: Data,
        log: ClickLog,
        start: ClickModel | None,
        checkpoint: store.Folder | None,
        resume: bool,
    ) -> ClickModel:
        table, head = self._new_table(), data.head
        if start is None:
            machine, clicks = Machine.sized_for(head, table.dim - 1), float(head.labels.sum())
            bias = math.log((clicks + 1) / (len(head) - clicks + 1))
        else:
            machine, bias = start._machine, start.bias
            for keys, rows in start.table.items():
                table.assign(keys, rows, start.table.state(keys))
        steps = Steps(
            self.seed, self.threads, self.batch_size, self.learning_rate, self.regularization
        )
        settled = dataclasses.replace(
            self, epochs=self.epochs or (1 if data.rest else _MOST_EPOCHS)
        )
        held = 0 if data.validation is None else len(data.validation)
        # A checkpoint made with other rows held out was trained on other data.
        data = dataclasses.replace(data, fingerprint=f"{data.fingerprint}-{held}")
        with contextlib.closing(ClickJob(steps, data, machine, table, bias)) as job:
            history = train(settled, job, checkpoint, resume)
        job.return_to_best()
        rows, scores = history[-1]["samples"] + held, _best_scores(history)
        return ClickModel(
            job.table,
            float(job.bias[0]),
            machine,
            log.columns,
            rows,
            history,
            settled._stored(),
            scores,
        )


def _best_scores(history: History) -> dict[str, float]:
    best = min(history, key=lambda epoch: epoch.get("validation_logloss", -epoch["epoch"]))
    names = ("train_auc", "validation_auc", "validation_logloss")
    return {"train_logloss": best["loss"], **{name: best[name] for name in names if name in best}}


def _size_of(source: Any) -> int | None:
    is_file = isinstance(source, str | os.PathLike) and Path(source).is_file()
    return Path(source).stat().st_size if is_file else None


def _is_read_once(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return hasattr(source, "read") or isinstance(source, Iterator)
    return os.fspath(source) == "-" or Path(source).is_fifo() or Path(source).is_char_device()
