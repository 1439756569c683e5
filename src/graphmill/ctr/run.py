"""Settles what the settings leave open, from the log or a checkpoint, and trains the model."""

import contextlib
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import log as logger
from graphmill.base.messages import warn
from graphmill.ctr import format_1, kinds, tuning
from graphmill.ctr.columns import ClickReadOptions, LogColumns
from graphmill.ctr.data import KeptLog, LogSplit, split_rows
from graphmill.ctr.features import FeatureMaker
from graphmill.ctr.fm import FactorizationMachine
from graphmill.ctr.job import ClickData, ClickJob
from graphmill.ctr.log import ClickLog
from graphmill.ctr.model import ClickModel, diagnosed
from graphmill.ctr.rows import PackedRows
from graphmill.ctr.scores import scores_of, telling_columns
from graphmill.ctr.settings import MOST_EPOCHS, ClickSettings
from graphmill.io.reader import Source
from graphmill.training.checkpoints import latest_checkpoint
from graphmill.training.loop import run_job, run_trial
from graphmill.training.model import Record
from graphmill.training.trainer import FitRequest

# With the weight, these fill whole cache lines.
_SHORT_LOG_RANK, _LONG_LOG_RANK = 31, 15
# A long log's batch grows with it, but leaves an epoch this many steps.
_LEAST_BATCH, _MOST_BATCH, _LEAST_STEPS = 256, 16_384, 400
# The cells that are searched for a leak.
_LEAK_CELLS = 1 << 18


@dataclass(frozen=True)
class SavedPlan:
    """What the run that is being resumed had decided. One of format 1 has no `columns`."""

    fingerprint: str
    settings: dict[str, Any]
    columns: LogColumns | None = None
    machine: FactorizationMachine | None = None
    held_out: int = 0

    @classmethod
    def of(cls, request: FitRequest[ClickModel]) -> "SavedPlan | None":
        stored = (
            latest_checkpoint(request.checkpoint) if request.resume and request.checkpoint else None
        )
        if stored is None or "click" not in stored.meta:
            return None
        with stored.understood():
            meta, plan = stored.meta, stored.meta["click"].get("plan")
            saved = cls(str(meta["fingerprint"]), dict(meta["settings"]))
            if plan is None:
                return saved
            rank, linear, pairs = plan["machine"]
            return replace(
                saved,
                columns=LogColumns.from_stored(plan["columns"]),
                machine=FactorizationMachine(int(rank), float(linear), float(pairs)),
                held_out=abs(int(plan["held_out"])),
            )


def columns_to_learn(
    source: Source, reading: ClickReadOptions, older: ClickModel | None, saved: SavedPlan | None
) -> LogColumns:
    if saved is not None and saved.columns is None:
        return older.columns if older else format_1.columns_of(source, reading)
    return older.columns.continued_in(source, reading) if older else LogColumns.of(source, reading)


class ClickRun:
    """A log that has been read, with the `columns` that were decided for it."""

    def __init__(
        self,
        given: ClickSettings,
        request: FitRequest[ClickModel],
        log: ClickLog,
        kept: KeptLog,
        saved: SavedPlan | None,
    ) -> None:
        self._given, self._request, self._log, self._kept = given, request, log, kept
        self._older, self._group, self._saved = request.init, request.group, saved
        self._is_long = kept.spool is not None
        self._is_released = saved is not None and saved.columns is None
        self._sample = kept.sample(log, self._group)
        self._fingerprint = self._new_fingerprint()
        self._plan = saved if saved and saved.fingerprint == self._fingerprint else None
        if (
            self._plan
            and self._plan.columns
            and len(self._plan.columns.rules) == len(log.columns.rules)
        ):
            self.columns = self._plan.columns
        else:
            rules = kinds.decided(log.columns.rules, self._sample, not self._is_long, given.threads)
            self.columns = replace(log.columns, rules=rules)
        log.say(self._group, self.columns)
        self._warn_of_leaks()
        self._features = FeatureMaker(self.columns.rules, kept.totals.mean_weight)

    def _new_fingerprint(self) -> str:
        columns, totals, older = self._log.columns, self._kept.totals, self._older
        features = [(rule.name, rule.kind) for rule in columns.rules]
        known = [columns.label, features, columns.positive, totals.rows, totals.checksum]
        # A checkpoint's rows mean something only with the model that they started from.
        described = f"{known!a} {older and (older.machine, older.bias)}"
        return f"{zlib.crc32(described.encode()):08x} {totals.checksum:016x}"

    def _some_rows(self, cells: int) -> PackedRows:
        totals = self._kept.totals
        return self._sample.rows.take(slice(max(cells * totals.rows // totals.cells, 2000)))

    def _warn_of_leaks(self) -> None:
        found = telling_columns(
            self.columns.rules, self._some_rows(_LEAK_CELLS), self._given.threads
        )
        for name, score in list(found.items())[:3] if self._group.rank == 0 else ():
            warn(
                f"The column {quote(name)} alone gives the label away (AUC {score:.3f}). If it is "
                f"known only after the click, leave it out with {option('ignore')}."
            )

    def _settled(self) -> ClickSettings:
        """Everything but the learning rate and the penalty."""
        given, older, saved = self._given, self._older, self._saved.settings if self._saved else {}
        rank = _LONG_LOG_RANK if self._is_long else _SHORT_LOG_RANK
        rank = older.machine.rank if older else given.rank or rank
        batch_size = _LEAST_BATCH
        if self._is_long:
            fitting = self._kept.totals.rows // (_LEAST_STEPS * self._group.size)
            batch_size = min(max(1 << fitting.bit_length() >> 1, _LEAST_BATCH), _MOST_BATCH)
        is_unwatched = self._is_long and (self._is_released or given.validation == 0)
        return replace(
            given,
            epochs=given.epochs or (1 if is_unwatched else MOST_EPOCHS),
            rank=rank if given.method == "fm" else None,
            batch_size=given.batch_size or saved.get("batch_size", batch_size),
        )

    def _rows_to_hold_out(self) -> int:
        given, rows = self._given, self._kept.totals.rows
        if self._is_released and not (self._is_long and given.validation):
            is_wanted = given.epochs is None and not self._is_long
            return format_1.rows_to_hold_out(rows, given.validation, is_wanted)
        return (
            self._plan.held_out if self._plan else self._kept.rows_to_hold_out(given.epochs is None)
        )

    def _machine(self, settings: ClickSettings) -> FactorizationMachine:
        if self._older:
            return self._older.machine
        rank = settings.rank or 0
        if self._plan and self._plan.machine:
            return replace(self._plan.machine, rank=rank)
        return FactorizationMachine.sized_for(self._features(self._some_rows(1 << 20)), rank)

    def _first_bias(self) -> float:
        if self._older:
            return self._older.bias - math.log(self._given.negative_rate)
        totals = self._kept.totals
        clicks = totals.rate * totals.rows
        return math.log((clicks + 1) / (totals.rows - clicks + 1))

    def _tuned(
        self, settings: ClickSettings, data: ClickData, machine: FactorizationMachine
    ) -> tuple[ClickSettings, ClickData]:
        """The learning rate and the penalty are given; or else the checkpoint's, the older model's,
        or chosen on held-out rows."""
        if earlier := self._saved or self._older:
            known = earlier.settings | {k: v for k, v in vars(settings).items() if v is not None}
            settings = replace(
                settings,
                learning_rate=known.get("learning_rate"),
                regularization=known.get("regularization"),
            )
        rates, penalties = tuning.candidates(settings, self._kept.totals.rate, self._is_long)
        rate, penalty = rates[0], penalties[0]
        if self._is_long:
            if settings.regularization is None and data.validation is not None:
                return replace(settings, learning_rate=rate), replace(data, first_penalty=penalty)
        elif len(rates) * len(penalties) > 1 and (held := self._kept.rows_to_hold_out(True)):
            rate, penalty = self._by_trials(rates, penalties, settings, machine, held)
        return replace(settings, learning_rate=rate, regularization=penalty), data

    def _by_trials(
        self,
        rates: Sequence[float],
        penalties: Sequence[float | None],
        settings: ClickSettings,
        machine: FactorizationMachine,
        held: int,
    ) -> tuning.Choice:
        """Every rank has all rows of a short log, and runs the same trials."""
        rows, features = self._sample.rows, self._features
        if in_time := settings.order == "time" and self._group.size == 1:
            assert self._kept.rows is not None
            rows = self._kept.rows
        trained, held_out = map(features, split_rows(rows, held, in_time))
        if not held_out.weights.any():
            return rates[0], penalties[0]
        data = ClickData(trained, held_out, features.columns, rate=self._rate())
        settings = replace(settings, order="time" if in_time else "shuffled")
        found = tuning.best_choice(rates, penalties, settings, data, machine, self._first_bias())
        rate, penalty = self._group.all_gather_json(found)[0]
        chosen = [option("learning_rate", rate)] * (len(rates) > 1)
        chosen += [option("regularization", penalty)] * (len(penalties) > 1)
        logger.info(f"Chose {' and '.join(chosen)} on {held:,} held-out rows.")
        return rate, penalty

    def _rate(self) -> float | None:
        """A warm start, or a log in order of time, is to follow another rate than this log's."""
        rate = self._kept.totals.rate
        is_matched = not (self._older or self._is_released or self._given.order == "time")
        return rate if is_matched and 0 < rate < 1 else None

    def _data(self, split: LogSplit, held: int, machine: FactorizationMachine) -> ClickData:
        features, totals, group = self._features, self._kept.totals, self._group
        validation = features(split.validation) if group.total(len(split.validation)) else None
        # A short log's chunks do not depend on its order, unless that is to be kept.
        keeps_order = self._is_long or self._is_released or self._given.order == "time"
        notes: dict[str, Any] = {"order": totals.order if keeps_order else 0}
        fingerprint = self._fingerprint
        if self._is_released:
            whole = None if self._kept.rows is None else features(self._kept.rows)
            older = self._older.machine if self._older else None
            fingerprint = format_1.fingerprint(
                self._log, self._request.data, whole, validation is not None, older, group
            )
            notes["released_rows"] = totals.rows if validation is None else None
        else:
            terms = [machine.rank, machine.linear, machine.pairs]
            notes["plan"] = {"columns": self.columns.stored(), "machine": terms, "held_out": held}
        base_rate_loss = math.nan
        if validation is not None:
            labels, weights = (
                group.all_gather(each)[0] for each in (validation.labels, validation.weights)
            )
            base_rate_loss = scores_of(labels, labels, weights).get("base_rate_logloss", math.nan)
            self._check_validation(labels, weights)
        window = split.window
        return ClickData(
            features(split.head),
            validation,
            features.columns,
            split.windows,
            window and (lambda number: features(window(number))),
            self._rate(),
            stops_soon=self._is_long and self._given.epochs is None,
            first_batch_size=None if self._given.batch_size else _LEAST_BATCH,
            base_rate_loss=base_rate_loss,
            fingerprint=fingerprint,
            notes=notes,
        )

    def _check_validation(self, labels: Array, weights: Array) -> None:
        if not weights.any():
            raise InputError(
                f"Every held-out row of {self._log.name} has the weight 0. "
                f"Drop such rows, or pass {option('validation', 0)}."
            )

    def _refuse_sorted_labels(self, split: LogSplit) -> None:
        """Chance alone would hardly ever leave a label out of rows that should hold 20 of it."""
        totals = self._kept.totals
        rarer = min(totals.clicks, totals.rows - totals.clicks) / totals.rows
        last = split.validation if self._group.total(len(split.validation)) else split.head
        labels = last.labels_and_weights()[0][-math.ceil(20 / max(rarer, 1e-9)) * 4 :]
        labels = self._group.all_gather(labels)[0]
        if len(labels) * rarer >= 20 and labels.min() == labels.max():
            raise InputError(
                f"The last {len(labels):,} rows of {self._log.name} have one label, so it is "
                f"sorted by label and not by time. Leave {option('order', 'time')} out."
            )

    def _job(
        self, settings: ClickSettings, data: ClickData, machine: FactorizationMachine
    ) -> ClickJob:
        table, group, older = settings.new_table(settings.group), self._group, self._older
        if older:
            for block in older.table.items():
                keys, values = (each[group.rank :: group.size] for each in block)
                table.assign(keys, values, older.table.state(keys))
        return ClickJob(settings, data, machine, table, self._first_bias())

    def _refitted(self, settings: ClickSettings, machine: FactorizationMachine) -> ClickJob:
        """Trains again, on the held-out rows too. A short log can afford that, and needs them."""
        rows = self._features(self._kept.split(0).head)
        data = ClickData(rows, None, self._features.columns, rate=self._rate())
        with contextlib.closing(self._job(settings, data, machine)) as job:
            run_trial(settings, job)
            job.anneal()
        return job

    def train(self) -> ClickModel:
        request, group = self._request, self._group
        settings, held = self._settled(), self._rows_to_hold_out()
        split = self._kept.split(held, self._is_released)
        if settings.order == "time":
            self._refuse_sorted_labels(split)
        machine = self._machine(settings)
        settings, data = self._tuned(settings, self._data(split, held, machine), machine)
        with contextlib.closing(self._job(settings, data, machine)) as job:
            history = run_job(settings, job, request.checkpoint, request.resume)
        job.return_to_best()
        best = min(history, key=lambda epoch: epoch.get("validation_logloss", -epoch["epoch"]))
        names = ("train_auc", "validation_auc", "validation_logloss")
        scores = {
            "train_logloss": best["loss"],
            **{name: best[name] for name in names if name in best},
        }
        if data.validation is not None:
            scores["validation_base_rate_logloss"] = data.base_rate_loss
        settings = replace(settings, regularization=best.get("penalty", settings.regularization))
        record = Record(history, settings.stored_values(), scores)
        bias, count = job.final_bias(), self._kept.totals.rows
        model = ClickModel(job.table, bias, machine, self.columns, count, record)
        rows = self._sample.rows if data.validation is None else split.validation.gathered(group)
        said = "training" if data.validation is None else "validation"
        model.diagnosis = diagnosed(model, rows, said, settings.negative_rate, settings.seed)
        if data.validation is None or self._is_released:
            return model
        if settings.order == "time":
            job.learn_held_out(best["epoch"])
        elif settings.validation is None and not self._is_long:
            job = self._refitted(replace(settings, epochs=best["epoch"]), machine)
        model.table, model.bias = job.table, job.final_bias()
        return model
