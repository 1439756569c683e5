"""When training ends. It has open epochs, at a constant learning rate and with the validation MRR
after each; and then closing epochs, in which the rate falls linearly to zero."""

from dataclasses import dataclass, field

# A smaller gain in MRR is noise, or not worth more epochs.
_LEAST_GAIN = 0.003


@dataclass
class LinkSchedule:
    epochs: int
    patience: int
    validates: bool
    # The validation MRR after each open epoch so far, and whether a closing one has begun.
    scores: list[float] = field(default_factory=list)
    is_closing: bool = False

    def _has_stalled(self) -> bool:
        earlier, latest = self.scores[: -self.patience], self.scores[-self.patience :]
        return bool(earlier) and max(latest) < max(earlier) + _LEAST_GAIN

    @property
    def closing(self) -> range:
        """The closing epochs, as far as is known now."""
        if not self.validates:
            return range(self.epochs // 2, self.epochs)
        done = len(self.scores)
        if self._has_stalled():
            return range(done, min(done + max(2, -(-done // 2)), self.epochs))
        return range(done if self.is_closing else max(done, 2 * self.epochs // 3), self.epochs)

    def rate(self, epoch: float) -> float:
        """As a share of the first, so many epochs into training."""
        closing = self.closing
        return min(1.0, (closing.stop - epoch) / max(len(closing), 1))
