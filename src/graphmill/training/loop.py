"""The one training loop: progress, history, checkpoints, signals, divergence and early stopping."""

import contextlib
import copy
import math
import signal
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NoReturn

from graphmill.base.arrays import Array
from graphmill.base.errors import DivergedError, option, printable
from graphmill.base.messages import log, progress_bar
from graphmill.base.signals import handling
from graphmill.base.threads import thread_count
from graphmill.distributed.group import Group
from graphmill.store import Folder
from graphmill.training.checkpoints import Checkpoints, Cursor
from graphmill.training.job import ChunkResult, Job
from graphmill.training.model import History
from graphmill.training.settings import TrainingSettings

# Long enough that threads seldom wait for one another, short enough to answer Ctrl-C.
_ROUND_SECONDS = 0.3


def run_job(
    trainer: TrainingSettings, job: Job, checkpoint: Folder | None, resume: bool
) -> History:
    """Runs the job to its end. The caller has `claimed` any `checkpoint` folder. The last
    checkpoint is of that end, unless the model needs its room."""
    group = Group.of(trainer.group)
    if group.size > 1:
        saving = {
            "checkpoint": checkpoint is not None,
            "resume": resume,
            "checkpoint_epochs": trainer.checkpoint_epochs,
        }
        what = {"the trainer": type(trainer).__name__, "the data": job.fingerprint}
        group.check_same(trainer.stored_values() | saving | what)
    checkpoints = None if checkpoint is None else Checkpoints(checkpoint, trainer, job, group)
    loop = _Loop(trainer, job, checkpoints, group)
    title = type(trainer).__name__
    total = None if job.chunks_per_epoch is None else trainer.epochs * job.chunks_per_epoch
    if resume:
        loop.resume()
    with _deferred_signals(checkpoint is not None) as caught, progress_bar(title, total) as show:
        try:
            loop.run(caught, show)
        except OSError as error:
            if checkpoints and loop.saved_position and error.strerror:
                error.strerror += (
                    f". The last checkpoint is whole: go on with {option('resume', True)}"
                )
            raise
    return loop.cursor.history


def run_trial(trainer: TrainingSettings, job: Job) -> History:
    """Runs a job that only tries some settings: with no checkpoint, and without a word."""
    loop = _Loop(trainer, job, None, Group.of(trainer.group), say=lambda note: None)
    loop.run([], lambda done, detail: None)
    return loop.cursor.history


@contextlib.contextmanager
def _deferred_signals(enabled: bool) -> Iterator[list[int]]:
    """Holds back Ctrl-C and SIGTERM until a checkpoint is written. A second one acts at once."""
    caught: list[int] = []
    wanted = (signal.SIGINT, signal.SIGTERM) if enabled else ()
    numbers = [each for each in wanted if signal.getsignal(each) not in (None, signal.SIG_IGN)]

    def stop() -> NoReturn:
        raise KeyboardInterrupt if caught[-1] == signal.SIGINT else SystemExit(128 + caught[-1])

    def catch(number: int, frame: object) -> None:
        caught.append(number)
        if len(caught) > 1:
            stop()

    with handling(numbers, catch):
        yield caught
    if caught:
        stop()


class _Loop:
    def __init__(
        self,
        trainer: TrainingSettings,
        job: Job,
        checkpoints: Checkpoints | None,
        group: Group,
        say: Callable[[str], None] = log.info,
    ) -> None:
        self.say = say
        self.trainer, self.job, self.checkpoints, self.group = trainer, job, checkpoints, group
        self.cursor = Cursor()
        self.best: dict[str, Array] = {}
        self.round_size = job.chunks_at_once * int(
            group.all_reduce(thread_count(trainer.threads), "max")
        )
        self.saved_at = perf_counter()
        self.saved_position: tuple[int, int] | None = None

    def resume(self) -> None:
        latest = self.checkpoints.latest() if self.checkpoints else None
        if self.checkpoints and latest:
            self.cursor, self.best = self.checkpoints.restore(latest)
            self.saved_position = (self.cursor.epoch, self.cursor.chunk)
            log.info(f"Resuming from {printable(latest)}, {self._place()}.")
        else:
            log.info("There is no checkpoint yet, so training starts from the beginning.")

    def _place(self) -> str:
        cursor, chunks = self.cursor, self.job.chunks_per_epoch
        if not cursor.chunk:
            return f"after epoch {cursor.epoch}" if cursor.epoch else "at the start"
        part = f"{cursor.chunk / chunks:.0%}" if chunks else f"{cursor.samples:,} samples"
        return f"{part} into epoch {cursor.epoch + 1}"

    def _is_done(self) -> bool:
        if self.job.has_converged(self.cursor.history):
            return True
        return self.cursor.epoch >= self.trainer.epochs or self._out_of_patience()

    def run(self, caught: list[int], show: Callable[[float, str], None]) -> None:
        trainer = self.trainer
        while not self._is_done():
            epoch_ended = self._train_round()
            cursor = self.cursor
            done = cursor.epoch * (self.job.chunks_per_epoch or 0) + cursor.chunk
            show(done, f"epoch {cursor.epoch + 1}, loss {cursor.loss / max(cursor.scored, 1):.4f}")
            if epoch_ended:
                self._end_epoch()
            # Clocks and signals differ between ranks, and their decisions must not.
            overdue = perf_counter() - self.saved_at > trainer.checkpoint_seconds
            wishes = [max(caught, default=0), overdue, self.round_size]
            stop, overdue, self.round_size = self.group.all_reduce(wishes, "max").tolist()
            every = trainer.checkpoint_epochs
            if stop or overdue or (epoch_ended and every and self.cursor.epoch % every == 0):
                self._checkpoint(stopping=bool(stop))
            if stop:
                caught[:] = [stop]
                log.info(f"Stopped at a checkpoint. Go on with {option('resume', True)}.")
                return
        self._checkpoint(stopping=False)
        if not self.checkpoints:
            self._check_finite()
        for name, array in self.best.items():
            self.job.arrays()[name][...] = array
        if self.job.watched and (since := self._epochs_since_best()):
            self.say(f"Keeping epoch {self.cursor.epoch - since}, the best by {self.job.watched}.")

    def _train_round(self) -> bool:
        """Trains some chunks, and says whether the epoch is over."""
        cursor, limit = self.cursor, self.job.chunks_per_epoch
        stop = cursor.chunk + self.round_size
        chunks = range(cursor.chunk, stop if limit is None else min(stop, limit))
        started = perf_counter()
        tallies = list(self.job.train(cursor.epoch, chunks))
        seconds = perf_counter() - started
        self._add(tallies, seconds)
        fitting = int(len(chunks) * _ROUND_SECONDS / max(seconds, 1e-6))
        threads = 1 if self.trainer.deterministic else thread_count(self.trainer.threads)
        unit = threads * self.job.chunks_at_once
        self.round_size = max(unit, min(fitting, 8 * self.round_size) // unit * unit)
        return len(tallies) < len(chunks) or cursor.chunk == limit

    def _add(self, tallies: list[ChunkResult], seconds: float) -> None:
        cursor = self.cursor
        sums = self.group.all_reduce([[float(t.samples), t.loss, t.scored] for t in tallies])
        tallies = [ChunkResult.of(each, t.phases) for each, t in zip(sums, tallies, strict=True)]
        loss, scored = sum(tally.loss for tally in tallies), sum(tally.scored for tally in tallies)
        if not math.isfinite(loss) or loss / max(scored, 1) > self.job.loss_limit:
            self._diverged()
        measured = sum(sum(tally.phases.values()) for tally in tallies)
        for tally in tallies:
            cursor.advance(tally)
            for phase, share in tally.phases.items() if measured else ():
                self._spend(phase, seconds * share / measured)
        if not measured:
            self._spend("train", seconds)

    def _spend(self, phase: str, seconds: float) -> None:
        self.cursor.phases[phase] = self.cursor.phases.get(phase, 0.0) + seconds

    def _end_epoch(self) -> None:
        cursor, started = self.cursor, perf_counter()
        loss = cursor.loss / max(cursor.scored, 1)
        if scores := self.job.score(cursor.epoch, loss):
            self._spend("score", perf_counter() - started)
        seconds = sum(cursor.phases.values())
        entry: dict[str, Any] = {"epoch": cursor.epoch + 1, "loss": loss, **scores}
        entry |= {"samples": cursor.samples, "seconds": seconds, "phases": cursor.phases}
        if self.group.size > 1:
            entry["phases_by_rank"] = self.group.all_gather_json(cursor.phases)
            entry["phases"] = entry["phases_by_rank"][0]
            entry["seconds"] = seconds = sum(entry["phases"].values())
        entry["trace"] = [loss / scored for loss, scored in cursor.bins if scored]
        self.cursor = Cursor(epoch=cursor.epoch + 1, history=[*cursor.history, entry])
        if self.job.watched and self._epochs_since_best() == 0:
            self.best = copy.deepcopy(self.job.arrays())
        shown = "".join(f", {name} {value:.4f}" for name, value in scores.items())
        took = f"{seconds:.2f} s" if seconds >= 0.1 else f"{1000 * seconds:.1f} ms"
        self.say(f"Epoch {entry['epoch']}/{self.trainer.epochs}: loss {loss:.4f}{shown}, {took}")

    def _epochs_since_best(self) -> int:
        scores = [entry[self.job.watched or ""] for entry in self.cursor.history]
        best = max if self.job.watched_rises else min
        return len(scores) - 1 - scores.index(best(scores)) if scores else 0

    def _out_of_patience(self) -> bool:
        return bool(self.job.watched) and self._epochs_since_best() >= max(self.job.patience, 1)

    def _checkpoint(self, stopping: bool) -> None:
        position = (self.cursor.epoch, self.cursor.chunk)
        if self.checkpoints and position != self.saved_position:
            self._check_finite()
            if stopping or not self.checkpoints.would_crowd_out_model():
                self.checkpoints.save(self.cursor, self.best, self._is_done())
                self.saved_position = position
        self.saved_at = perf_counter()

    def _check_finite(self) -> None:
        if not self.group.all_reduce(self.job.is_finite(self.trainer.threads), "min"):
            self._diverged()

    def _diverged(self) -> NoReturn:
        latest = self.checkpoints.latest() if self.checkpoints and self.saved_position else None
        kept = (
            f"With {option('resume', True)} it goes on from the last good checkpoint, "
            f"{printable(latest)}."
            if latest
            else "Nothing was saved."
        )
        epoch = min(self.cursor.epoch + 1, self.trainer.epochs)
        raise DivergedError(
            f"Training diverged in epoch {epoch}: the step is too large for this data. "
            f"Lower {option('learning_rate')}. {kept}"
        )
