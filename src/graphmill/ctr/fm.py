"""A factorisation machine whose rows live in a table: one minibatch's logits and gradients."""

import math
from dataclasses import dataclass

import numpy as np

from graphmill.base.arrays import Array, aligned_empty, padded_width
from graphmill.ctr.log import Samples
from graphmill.distributed.group import Group
from graphmill.kernels import cpu
from graphmill.table.dedup import unique_keys
from graphmill.table.tasks import fixed_width

_NO_LABELS = np.empty(0, np.float32)
_NO_GRADIENTS = np.empty((0, 0), np.float32)
_USUAL_FEATURES = 10


@dataclass(frozen=True)
class Minibatch:
    """Samples whose features are `keys[features]`, so that each row is pulled once."""

    samples: Samples
    keys: Array
    features: Array

    @classmethod
    def of(cls, samples: Samples) -> "Minibatch":
        unique = unique_keys(samples.keys, np.arange(len(samples.keys)))
        return cls(samples, unique.keys, unique.inverse)


@dataclass(frozen=True)
class FactorizationMachine:
    """logit = bias + linear * (sum of x w) + pairs * (sum over pairs of x x' <v, v'>)."""

    rank: int
    linear: float
    pairs: float

    @classmethod
    def sized_for(cls, samples: Samples, rank: int, group: Group) -> "FactorizationMachine":
        """Scales the two terms, so that one learning rate suits any number and size of features.

        Every row of a sample steps at once, so without this the logit would move further the more
        features, and pairs of them, there are.
        """
        values = samples.values.astype(np.float64)
        squares = values @ values if len(values) else len(samples.keys)
        rows, features, squares = group.all_reduce(
            [len(samples), len(samples.keys), float(squares)]
        ).tolist()
        crowding = max(features / rows, 2) / _USUAL_FEATURES
        size = min(max(math.sqrt(squares / features), 1e-9), 1e9) if features else 1.0
        return cls(rank, 0.3 / math.sqrt(crowding) / size, 1 / (max(crowding, 1) * size) ** 2)

    def fingerprint(self) -> str:
        """Checkpoints of a warm start hold this very text."""
        return f"Machine(rank={self.rank}, linear={self.linear!r}, pairs={self.pairs!r})"

    def _run(
        self, rows: Array, batch: Minibatch, bias: float, l2: float, labels: Array, gradients: Array
    ) -> tuple[Array, float, float]:
        samples, dim = batch.samples, self.rank + 1
        scales, logits = np.zeros((4, padded_width(dim)), np.float32), np.empty(len(samples), "f4")
        scales[0, 0], scales[1, 1:dim], scales[2, 1:dim] = self.linear, self.pairs, l2
        loss, slope = cpu.clicks.machine_of(fixed_width(dim))(
            rows,
            batch.features,
            samples.values,
            samples.offsets,
            bias,
            scales,
            logits,
            labels,
            gradients,
        )
        return logits, loss, slope

    def logits(self, rows: Array, batch: Minibatch, bias: float) -> Array:
        return self._run(rows, batch, bias, 0.0, _NO_LABELS, _NO_GRADIENTS)[0]

    def gradients(
        self, rows: Array, batch: Minibatch, bias: float, l2: float
    ) -> tuple[Array, Array, float, float]:
        """The rows' padded gradients, the logits, the summed log loss and the bias's gradient."""
        gradients = aligned_empty(len(rows), padded_width(self.rank + 1))
        gradients.fill(0)
        found = self._run(rows, batch, bias, l2, batch.samples.labels, gradients)
        return gradients, *found


def probabilities(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits))
