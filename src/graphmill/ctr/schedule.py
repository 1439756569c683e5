"""How a long log's validation rows steer its one run: the penalty, and when to stop.

Trials on a sample give only a start, as its features are far rarer than the log's. A gain is how
far the log loss lies below the base rate's.
"""

from collections.abc import Mapping

from graphmill.training.model import History

# Shares of the gain on trained rows that held-out rows lack: a slight overfit, and a plain one.
_SLIGHT, _PLAIN = 0.1, 0.25
# Shares of the gain that are too little: from an epoch to keep its penalty, and from two to go on.
_SLOW, _STALLED = 0.03, 0.01


def gain_of(scores: Mapping[str, float]) -> float:
    return scores["base_rate_logloss"] - scores["logloss"] if scores else 0.0


def overfit(trained_gain: float, held_out_gain: float) -> float:
    return min(max(1 - held_out_gain / trained_gain, 0.0), 1.0) if trained_gain > 0 else 0.0


def next_penalty(penalty: float, added: float, gain: float, overfit: float) -> float:
    """After an epoch that `added` so much to the `gain`. It falls while it holds the model back."""
    return float(f"{penalty / 3:.2g}") if added < _SLOW * gain and overfit < _SLIGHT else penalty


def has_converged(history: History, base_rate_loss: float, features: int) -> bool:
    losses, overfit = [epoch["validation_logloss"] for epoch in history], history[-1]["overfit"]
    if len(losses) == 1:  # with so many rare ids, a second epoch only learns the log by heart
        return bool(overfit > _SLIGHT and 2 * features > history[0]["samples"])
    if overfit > _PLAIN and losses[-1] >= min(losses[:-1]):
        return True
    gain = abs(base_rate_loss - min(losses))
    return len(losses) > 2 and bool(min(losses[:-2]) - min(losses[-2:]) < _STALLED * gain)
