"""MatrixFactorization: its settings, and a fit from ratings to a recommender."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, overload

from graphmill.base.arrays import check_fits, padded_width
from graphmill.base.errors import InputError, option
from graphmill.base.messages import warn
from graphmill.base.settings import MAX_DIM, setting, takes
from graphmill.cluster.group import Group
from graphmill.factorization.factors import Matched
from graphmill.factorization.inputs import Inputs, read_inputs
from graphmill.factorization.job import FactorJob
from graphmill.factorization.model import Recommender
from graphmill.factorization.ratings import Ratings
from graphmill.factorization.result import Trained
from graphmill.factorization.rotation import RotatingJob
from graphmill.factorization.rule import Rule
from graphmill.factorization.split import UserSplit
from graphmill.io import store
from graphmill.io.reading import Reading
from graphmill.training.checkpoints import claimed
from graphmill.training.loop import train
from graphmill.training.model import History, Record
from graphmill.training.trainer import GpuTrainer

Init = Recommender | store.Folder | None
# On a card, a warp holds up to five rows in registers.
_WIDEST_ON_CARD = 1024


@dataclass(frozen=True, kw_only=True)
class MatrixFactorization(GpuTrainer):
    """Learns a vector for each user and item, whose product predicts a rating or ranks clicks.

    >>> ratings = {"user": [7, 7, 8], "item": [1, 2, 1], "rating": [5, 1, 4]}
    >>> model = gm.MatrixFactorization(rank=16).fit(ratings)
    >>> [item for item, prediction in model.recommend(8)]
    [2]
    """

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
        if self.device != "cpu" and self.rank > _WIDEST_ON_CARD:
            raise InputError(
                f"{option('rank')} is {self.rank}, but a GPU trains at most {_WIDEST_ON_CARD}. "
                f"Use {option('device', 'cpu')}."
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
    ) -> Recommender: ...

    @takes(Reading)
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
    ) -> Recommender | History:
        """Trains a recommender on Ratings, or on what `read_ratings` takes with `reading`.

        `test` is only scored. `checkpoint` names a folder to save progress to, and `resume` goes on
        from there. `init` is a model, or its folder, to start from: its users and items are matched
        by id and kept. In a group, every rank gives the same arguments and gets the whole model;
        with `save_to` the model is saved instead, without any rank holding it, and the history is
        returned.
        """
        trained = self._fit(data, test, checkpoint, resume, init, save_to, reading)
        return trained.whole() if save_to is None else trained.own.history

    def _fit(
        self,
        ratings: Any,
        test: Any,
        checkpoint: store.Folder | None,
        resume: bool,
        init: Init,
        save_to: store.Folder | None,
        reading: dict[str, Any],
    ) -> Trained:
        older = self._begin(Recommender, checkpoint, resume, init, save_to)
        group = Group._of(self.group)
        with claimed(checkpoint, resume, save_to, group):
            inputs = read_inputs(group, ratings, test, older, reading, self.threads)
            settled = self._with_loss(inputs.ratings, older)
            trained = settled._train(inputs, checkpoint, resume, older)
            if save_to is not None:
                trained.save(save_to)
        return trained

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
        with split.group._together():
            self._check(inputs, init)
        job = self._job(inputs, init)
        if checkpoint is not None or split.group.size > 1:
            mean = None if init is None else init._rule.mean
            job.fingerprint = f"{split.fingerprint(inputs.ratings, self.threads)} {mean!r}"
        history = train(self, job, checkpoint, resume)
        del job.kernels
        settings = {"method": "factorization", **self._stored()}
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
        job = (RotatingJob if split.group.size > 1 else FactorJob)(
            self, self._rule(ratings, split, init), ratings, inputs.seen, held_out, split
        )
        if init is not None:
            at = users.find(init._users.to_arrow()), items.find(init._items.to_arrow())
            job.start_from(init._factors, *at, init._noise)
        return job

    def _rule(self, ratings: Ratings, split: UserSplit, init: Recommender | None) -> Rule:
        if self.loss == "bpr":
            return Rule.of(self._stored())
        mean, spread = split.mean_and_deviation(ratings, self.threads)
        if not spread and split.count(ratings) > 1:
            warn(f"Every rating is {mean:g}. If these are clicks, use {option('loss', 'bpr')}.")
        if init is not None:  # rows that these ratings do not reach must keep their meaning
            mean, spread = init._rule.mean, max(init._rule.spread, spread)
        return Rule.of(self._stored(), mean, spread)
