"""Every trainer in a small size, with data in which an answer is planted.

Each case's data falls into groups that share no ids, so a part of it lacks some of the model's.
"""

from dataclasses import dataclass

import numpy as np

import graphmill as gm
from tests.embedding import planted as vectors
from tests.links import planted as links

ALL, FIRST, LAST = range(8), range(6), range(2, 8)


@dataclass(frozen=True)
class Vectors:
    trainer: object

    def data(self, groups=ALL):
        return vectors.planted(self.trainer, groups)

    def quality(self, model):
        return vectors.purity(model)

    def weights(self, model, groups=ALL):
        return model[[id for id in model.ids.tolist() if id // vectors.SIZE in groups]]


@dataclass(frozen=True)
class Ratings:
    """Each group has 60 users and 40 items. A user likes the items of their own kind, of four."""

    trainer: object

    def pairs(self, groups):
        user, item = np.divmod(np.arange(60 * 40), 40)
        first = np.repeat(groups, len(user)) * 100
        user, item = first + np.tile(user, len(groups)), first + np.tile(item, len(groups))
        held_out = np.random.default_rng(0).random(len(user)) < 0.3
        return user, item, user % 4 == item % 4, held_out

    def data(self, groups=ALL):
        user, item, likes, held_out = self.pairs(groups)
        if isinstance(self.trainer, gm.ALS) or self.trainer.loss == "bpr":
            return user[likes & ~held_out], item[likes & ~held_out]
        return user[~held_out], item[~held_out], 1 + 3.0 * likes[~held_out]

    def quality(self, model):
        user, item, likes, held_out = self.pairs(ALL)
        return ordered_share(model.predict(user[held_out], item[held_out]), likes[held_out])

    def weights(self, model, groups=ALL):
        return model.user_factors[np.isin(model.user_ids // 100, groups)]


@dataclass(frozen=True)
class Clicks:
    """For "fm" a click needs the two values to be both odd or both even, and for "lr" both odd."""

    trainer: object

    def data(self, groups=ALL, seed=0):
        random = np.random.default_rng(seed)
        rows = 1000 * len(groups)
        a, b = random.choice(groups, rows) * 10 + random.integers(6, size=(2, rows))
        label = a % 2 == b % 2 if self.trainer.method == "fm" else a * b % 2 == 1
        return {"a": a, "b": b, "label": label}

    def quality(self, model):
        log = self.data(seed=1)
        return ordered_share(model.predict(log), log["label"])

    def weights(self, model, groups=ALL):
        return model.predict(self.data(groups))


@dataclass(frozen=True)
class Links:
    """`typed` keeps the edge types of the planted facts."""

    trainer: object
    typed: bool

    def data(self, groups=ALL):
        graph = links.knowledge(groups)[0]
        return (
            graph
            if self.typed
            else gm.read_graph([e[::2] for e in links.edge_list(graph)], directed=True)
        )

    def quality(self, model):
        test = links.knowledge()[1]
        return model.evaluate(test if self.typed else {x: test[x] for x in ("source", "target")})[
            "auc"
        ]

    def weights(self, model, groups=ALL):
        return model[[id for id in model.ids.tolist() if id // links.SIZE in groups]]


def ordered_share(scores, truth):
    """The AUC: how often a true case scores above a false one."""
    return np.searchsorted(np.sort(scores[~truth]), scores[truth]).mean() / (~truth).sum()


CASES = {name: Vectors(trainer) for name, trainer in vectors.METHODS.items()} | {
    "ratings": Ratings(gm.MatrixFactorization(rank=12, epochs=12)),
    "harp": Ratings(gm.MatrixFactorization(rank=12, epochs=40, biases=False, optimizer="sgd")),
    "bpr": Ratings(gm.MatrixFactorization(rank=40, epochs=60, loss="bpr")),
    "als": Ratings(gm.ALS(rank=40)),
    "links": Links(gm.LinkPredictor(dim=24, epochs=6, patience=6, regularization=0.01), True),
    "plain-links": Links(gm.LinkPredictor(dim=24, epochs=6, patience=6), False),
    "fm": Clicks(gm.ClickTrainer(epochs=6)),
    "lr": Clicks(gm.ClickTrainer(epochs=2, method="lr")),
}
