"""MatrixFactorization: its settings, and a fit from ratings to a recommender."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from graphmill.base.arrays import check_fits, padded_width
from graphmill.base.errors import InputError, option
from graphmill.base.messages import log
from graphmill.base.settings import MAX_DIM, setting
from graphmill.factorization.factors import Matched
from graphmill.factorization.jobs import ClickJob, FactorJob, RatingJob
from graphmill.factorization.model import KIND, Recommender
from graphmill.factorization.ratings import Ratings, as_ratings, joined_ids, merged_clicks
from graphmill.factorization.rule import Rule
from graphmill.io import store
from graphmill.training.job import Trainer
from graphmill.training.loop import train


@dataclass(frozen=True, kw_only=True)
class MatrixFactorization(Trainer):
    """Learns a vector for each user and item, whose product predicts a rating or ranks clicks."""

    rank: int = setting(
        100, "Length of each user's and item's vector.", at_least=1, at_most=MAX_DIM
    )
    epochs: int = setting(20, "Passes over the ratings.", at_least=1)
    loss: Literal["squared", "bpr"] | None = setting(
        None, "squared predicts ratings; bpr ranks clicks. By default, bpr if there are no ratings."
    )
    biases: bool = setting(True, "Learn an offset for each user and item.")
    optimizer: Literal["adagrad", "sgd"] = setting(
        "adagrad", "adagrad shrinks each user's and item's step as it learns; sgd keeps it."
    )
    learning_rate: float | None = setting(
        None, "The first step's size; by default, one that suits the optimizer.", above=0
    )
    regularization: float | None = setting(
        None, "L2 penalty for each rating; by default, one that follows the data.", at_least=0
    )
    validation: float = setting(
        0.0, "Share of the ratings to hold out, for early stopping.", at_least=0, at_most=0.5
    )
    patience: int = setting(
        3, "Stop after this many epochs without a better validation score.", at_least=1
    )
    k: int = setting(10, "Length of the lists that recall and NDCG score.", at_least=1)
    train_ratio: float = setting(
        1.0,
        "Share of the ratings to train in an epoch; a timer ends each step.",
        above=0,
        at_most=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.deterministic and self.train_ratio < 1:
            raise InputError(
                f"{option('train_ratio', self.train_ratio)} ends steps by a timer, so its result "
                f"cannot repeat as {option('deterministic', True)} asks. Leave one of them out."
            )

    def fit(
        self,
        ratings: Any,
        test: Any = None,
        checkpoint: store.Folder | None = None,
        resume: bool = False,
        init: Recommender | store.Folder | None = None,
    ) -> Recommender:
        """Trains a recommender. `ratings` and `test` are Ratings, or what `read_ratings` takes.

        `test` is only scored. `init` is a model, or its folder, to go on from: its users and items
        are matched by id and kept.
        """
        if init is not None and not isinstance(init, Recommender):
            init = Recommender._load(store.open_store(init, KIND))
        ratings = as_ratings(ratings, self.threads)
        test = None if test is None else as_ratings(test, self.threads)
        return self._with_loss(ratings, init)._fit(ratings, test, checkpoint, resume, init)

    def _with_loss(self, ratings: Ratings, init: Recommender | None) -> "MatrixFactorization":
        usual: Any = "bpr" if ratings._values is None else "squared"
        return dataclasses.replace(
            self, loss=self.loss or (init.settings["loss"] if init else usual)
        )

    def _fit(
        self,
        ratings: Ratings,
        test: Ratings | None,
        checkpoint: store.Folder | None,
        resume: bool,
        init: Recommender | None,
    ) -> Recommender:
        self._check(ratings, test, init)
        seen = ratings
        if init is not None:
            ids = joined_ids((ratings._users, ratings._items), (init._users, init._items))
            ratings, seen = (
                ratings._under(*ids, self.threads),
                merged_clicks(*ids, init._seen, seen),
            )
        job = self._job(ratings, seen, test, init)
        if checkpoint is not None:
            job.fingerprint = f"{ratings._fingerprint(self.threads)} {job.rule.mean!r}"
        history = train(self, job, checkpoint, resume)
        del job.grid
        seen = Ratings(seen._users, seen._items, seen._indptr, seen._columns, None)
        settings = {"method": "factorization", **self._stored()}
        factors = job.factors()
        return Recommender(
            factors, seen, job.rule, job.noise.item(), history, settings, job.final_scores(factors)
        )

    def _check(self, ratings: Ratings, test: Ratings | None, init: Recommender | None) -> None:
        for name, each in (("training data", ratings), ("test data", test)):
            if each is not None and not len(each):
                raise InputError(f"The {name} is empty. Give it at least one row.")
            if each is not None and each._values is None and self.loss == "squared":
                raise InputError(
                    f"The {name} has users and items, but no ratings. Name their column with "
                    f"{option('columns')}, or learn from clicks with {option('loss', 'bpr')}."
                )
        for name in ("rank", "loss", "biases") if init is not None else ():
            assert init is not None
            if init.settings[name] != getattr(self, name):
                raise InputError(
                    f"The model in {option('init')} was trained with "
                    f"{option(name, init.settings[name])}. Use the same, or start without it."
                )
        rows = ratings.num_users + 2 * ratings.num_items
        check_fits(
            4 * rows * padded_width(self.rank) * (2 if self.validation else 1) + 16 * len(ratings),
            f"A model of rank {self.rank:,} for {ratings._summary()}",
            f"Lower {option('rank')}.",
        )

    def _job(
        self, ratings: Ratings, seen: Ratings, test: Ratings | None, init: Recommender | None
    ) -> FactorJob:
        users, items, held_out = ratings._users, ratings._items, {}
        if self.loss == "bpr" and not len(ratings := ratings._positive()):
            raise InputError(
                f"{option('loss', 'bpr')} takes values above 0 as clicks, and there are none. "
                f"Read only the user and the item with {option('columns')}."
            )
        if self.validation:
            ratings, validation = ratings._split(self.validation, self.seed)
            if not len(validation):
                raise InputError(
                    f"{option('validation', self.validation)} holds out none of these "
                    f"{len(ratings):,} ratings, as each user and item must keep one. "
                    "Raise it, or leave it out."
                )
            held_out["validation"] = Matched.of(validation, users, items)
        if test is not None:
            held_out["test"] = Matched.of(test, users, items)
        job = (ClickJob if self.loss == "bpr" else RatingJob)(
            self, self._rule(ratings, init), ratings, seen, held_out
        )
        if init is not None:
            at = users.find(init._users.to_arrow()), items.find(init._items.to_arrow())
            job.start_from(init._factors, *at, init._noise)
        return job

    def _rule(self, ratings: Ratings, init: Recommender | None) -> Rule:
        if self.loss == "bpr":
            return Rule.of(self._stored())
        mean, spread = ratings._mean_and_deviation(self.threads)
        if not spread and len(ratings) > 1:
            log.warning(
                f"Every rating is {mean:g}. If these are clicks, use {option('loss', 'bpr')}."
            )
        if init is not None:  # rows that these ratings do not reach must keep their meaning
            mean, spread = init._rule.mean, max(init._rule.spread, spread)
        return Rule.of(self._stored(), mean, spread)
