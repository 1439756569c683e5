"""`MatrixFactorization`: from ratings to a recommender."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from graphmill import store
from graphmill.base.arrays import check_fits, padded_width
from graphmill.base.errors import InputError, option
from graphmill.base.messages import warn
from graphmill.factorization.factors import Matched
from graphmill.factorization.inputs import Inputs, read_inputs
from graphmill.factorization.job import FactorJob
from graphmill.factorization.model import Recommender
from graphmill.factorization.ratings import Ratings
from graphmill.factorization.result import Trained
from graphmill.factorization.rotation import RotatingJob
from graphmill.factorization.rule import Rule
from graphmill.factorization.settings import FactorizationSettings
from graphmill.factorization.split import UserSplit
from graphmill.io.options import ReadOptions
from graphmill.training.loop import run_job
from graphmill.training.model import Record
from graphmill.training.trainer import FitRequest, Trainer


@dataclass(frozen=True, kw_only=True)
class MatrixFactorization(FactorizationSettings, Trainer[Recommender]):
    """Learns a vector for each user and item, whose product predicts a rating or ranks clicks.

    `fit` takes `Ratings`, or whatever `read_ratings` does.

    >>> ratings = {"user": [7, 7, 8], "item": [1, 2, 1], "rating": [5, 1, 4]}
    >>> model = gm.MatrixFactorization(rank=16).fit(ratings)
    >>> [item for item, prediction in model.recommend(8)]
    [2]
    """

    model_type = Recommender
    read_options = ReadOptions

    def train(self, request: FitRequest[Recommender]) -> Trained:
        group, older = request.group, request.init
        inputs = read_inputs(
            group, request.data, request.test, older, request.read_options, self.threads
        )
        settled = self._with_loss(inputs.ratings, older)
        return settled._train(inputs, request.checkpoint, request.resume, older)

    def _with_loss(self, ratings: Ratings, init: Recommender | None) -> "MatrixFactorization":
        usual: Any = "bpr" if ratings._values is None else "squared"
        return dataclasses.replace(
            self, loss=self.loss or (init.settings["loss"] if init else usual)
        )

    def _train(
        self,
        inputs: Inputs,
        checkpoint: store.Folder | None,
        resume: bool,
        init: Recommender | None,
    ) -> Trained:
        split, seen = inputs.split, inputs.seen
        with split.group.raise_on_all():
            self._check(inputs, init)
        job = self._job(inputs, init)
        if checkpoint is not None or split.group.size > 1:
            mean = None if init is None else init._rule.mean
            job.fingerprint = f"{split.fingerprint(inputs.ratings, self.threads)} {mean!r}"
        history = run_job(self, job, checkpoint, resume)
        del job.kernels
        settings = {"method": "factorization", **self.stored_values()}
        record = Record(history, settings, job.final_scores())
        own = Recommender(job.factors(), seen._without_values(), job.rule, job.noise.item(), record)
        return Trained(own, split, inputs.sizes)

    def _check(self, inputs: Inputs, init: Recommender | None) -> None:
        ratings, test = inputs.ratings, inputs.test.ratings if inputs.test else None
        for name, each in (("training data", ratings), ("test data", test)):
            if each is not None and each._values is None and self.loss == "squared":
                raise InputError(
                    f"The {name} has users and items, but no ratings. Name their column with "
                    f"{option('columns')}, or learn from clicks with {option('loss', 'bpr')}."
                )
        for name in ("rank", "loss", "biases"):
            if init is not None and init.settings[name] != getattr(self, name):
                raise InputError(
                    f"The model in {option('init')} was trained with "
                    f"{option(name, init.settings[name])}. Use the same, or start without it."
                )
        rows = ratings.num_users + 2 * ratings.num_items / inputs.split.group.size
        check_fits(
            4 * rows * padded_width(self.rank) * (2 if self.validation else 1) + 16 * len(ratings),
            f"A model of rank {self.rank:,} for {ratings._summary()}",
            f"Lower {option('rank')}.",
        )

    def _job(self, inputs: Inputs, init: Recommender | None) -> FactorJob:
        ratings, split, held_out = inputs.ratings, inputs.split, {}
        users, items = ratings._users, ratings._items
        if self.loss == "bpr" and not split.count(ratings := ratings._positive()):
            raise InputError(
                f"{option('loss', 'bpr')} takes values above 0 as clicks, and there are none. "
                f"Read only the user and the item with {option('columns')}."
            )
        if self.validation:
            ratings, validation = split.hold_out(ratings, self.validation, self.seed)
            if not split.count(validation):
                raise InputError(
                    f"{option('validation', self.validation)} holds out none of these "
                    f"{split.count(ratings):,} ratings, as each user and item must keep one. "
                    "Raise it, or leave it out."
                )
            held_out["validation"] = Matched.of(validation, users, items)
        if inputs.test is not None:
            held_out["test"] = inputs.test
        is_negative = None
        if self.loss == "bpr":
            # Items that only `init` knows would get no click to make up for being drawn.
            is_negative = (split.group.all_reduce(inputs.ratings._item_counts) > 0) | (init is None)
        job = (RotatingJob if split.group.size > 1 else FactorJob)(
            self,
            self._rule(ratings, split, init),
            ratings,
            inputs.seen,
            held_out,
            split,
            is_negative,
        )
        if init is not None:
            at = users.find(init._users.to_arrow()), items.find(init._items.to_arrow())
            job.start_from(init._factors, *at, init._noise)
        return job

    def _rule(self, ratings: Ratings, split: UserSplit, init: Recommender | None) -> Rule:
        if self.loss == "bpr":
            return Rule.of(self.stored_values())
        mean, spread = split.mean_and_deviation(ratings, self.threads)
        if not spread and split.count(ratings) > 1:
            warn(f"Every rating is {mean:g}. If these are clicks, use {option('loss', 'bpr')}.")
        if init is not None:  # rows that these ratings do not reach must keep their meaning
            mean, spread = init._rule.mean, max(init._rule.spread, spread)
        return Rule.of(self.stored_values(), mean, spread)
