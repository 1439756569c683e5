"""`MatrixFactorization`: from ratings to a recommender."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base.arrays import check_fits, index_type, padded_width, release_freed_memory
from graphmill.base.errors import InputError, option
from graphmill.base.messages import warn
from graphmill.base.threads import thread_count
from graphmill.distributed.group import Group
from graphmill.distributed.id_map import DistributedIdMap
from graphmill.distributed.save import distributed_save
from graphmill.factorization import storage
from graphmill.factorization.blocks import ItemLayout, column_bands
from graphmill.factorization.dataset import Dataset, read_dataset
from graphmill.factorization.distributed import RotatingJob, rotation_layout
from graphmill.factorization.distributed_ratings import read_shard
from graphmill.factorization.job import FactorJob
from graphmill.factorization.model import Recommender
from graphmill.factorization.objective import Objective, SgdRule, takes_clicks
from graphmill.factorization.ratings import Ratings
from graphmill.factorization.settings import FactorizationSettings
from graphmill.io.options import ReadOptions
from graphmill.store import Folder
from graphmill.training.checkpoints import saved_fingerprint
from graphmill.training.loop import run_job
from graphmill.training.model import History, Record
from graphmill.training.trainer import FitRequest, Trainer

# Ends a fingerprint. Checkpoints without it have integer items in the order of text if the users
# are text, and the other way round, so they resume with one type of id for both.
_OWN_ID_TYPES = " own id types"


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

    def train(self, request: FitRequest[Recommender]) -> "RecommenderShard":
        group, init = request.group, request.init
        read = read_dataset if group.size == 1 else read_shard
        saved = (
            saved_fingerprint(request.checkpoint) if request.checkpoint and request.resume else None
        )
        one_id_type = saved is not None and not saved.endswith(_OWN_ID_TYPES)
        data = read(request, None if init is None else init.seen, self.threads, one_id_type)
        release_freed_memory()  # the factors would not reuse what reading has freed
        settled = self._with_loss(data, init)
        with group.raise_on_all():
            settled._check(data, init)
        job = settled._job(data, init)
        if request.checkpoint is not None or group.size > 1:
            mean = None if init is None else init.objective.mean
            job.fingerprint = f"{data.fingerprint(self.threads)} {mean!r}"
            job.fingerprint += "" if one_id_type else _OWN_ID_TYPES
        history = run_job(settled, job, request.checkpoint, request.resume)
        settings = {"method": "factorization", **settled.stored_values()}
        record, seen = Record(history, settings, job.finish()), data.seen.without_values()
        model = Recommender(job.factors(), seen, job.objective, job.noise.item(), record)
        return RecommenderShard(model, group, data.sizes)

    def _with_loss(self, data: Dataset, init: Recommender | None) -> "MatrixFactorization":
        usual: Any = "bpr" if data.ratings.values is None else "squared"
        loss = self.loss or (init.settings["loss"] if init else usual)
        return dataclasses.replace(self, loss=loss)

    def _check(self, data: Dataset, init: Recommender | None) -> None:
        ratings, test = data.ratings, data.test.ratings if data.test else None
        for name, each in (("training data", ratings), ("test data", test)):
            if each is not None and each.values is None and not takes_clicks(self.loss):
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
        rows = ratings.num_users + 2 * ratings.num_items / data.group.size
        check_fits(
            4 * rows * padded_width(self.rank) * (2 if self.validation else 1) + 16 * len(ratings),
            f"A model of rank {self.rank:,} for {ratings.summary()}",
            f"Lower {option('rank')}.",
        )

    def _job(self, data: Dataset, init: Recommender | None) -> FactorJob:
        if clicks := takes_clicks(self.loss):
            data = self._as_clicks(data)
        if self.validation:
            data = self._with_validation(data)
        rule = SgdRule(self._objective(data, init), self.optimizer == "adagrad", self.learning_rate)
        counts = data.item_counts()
        threads = None if self.deterministic else thread_count(self.threads)
        if data.group.size == 1:
            layout = ItemLayout.of(counts, column_bands(len(data.ratings), threads), clicks)
            return FactorJob(self, rule, data, layout, init)
        layout = rotation_layout(data.group, counts, threads, clicks)
        with data.group.raise_on_all():
            return RotatingJob(self, rule, data, layout, init)

    def _as_clicks(self, data: Dataset) -> Dataset:
        if not data.count(clicks := data.ratings.clicks()):
            raise InputError(
                f"{option('loss', self.loss)} takes values above 0 as clicks, and there are none. "
                f"Read only the user and the item with {option('columns')}."
            )
        return dataclasses.replace(data, ratings=clicks)

    def _with_validation(self, data: Dataset) -> Dataset:
        kept, held = data.hold_out(self.validation, self.seed)
        if not data.count(held):
            raise InputError(
                f"{option('validation', self.validation)} holds out none of these "
                f"{data.count(kept):,} ratings, as each user and item must keep one. "
                "Raise it, or leave it out."
            )
        return dataclasses.replace(data, ratings=kept, validation=held)

    def _objective(self, data: Dataset, init: Recommender | None) -> Objective:
        if takes_clicks(self.loss):
            return Objective.of(self.stored_values())
        mean, std = data.mean_and_std(self.threads)
        if not std and data.count(data.ratings) > 1:
            warn(f"Every rating is {mean:g}. If these are clicks, use {option('loss', 'bpr')}.")
        if init is not None:  # rows that these ratings do not reach must keep their meaning
            mean, std = init.objective.mean, max(init.objective.std, std)
        return Objective.of(self.stored_values(), mean, std)


@dataclass(frozen=True, eq=False)
class RecommenderShard:
    """In a group, `model` has only this rank's users and its share of the items' factors."""

    model: Recommender
    group: Group
    # The input's users, items, ratings and repeats.
    sizes: dict[str, int]

    @property
    def history(self) -> History:
        return self.model.history

    def _joinable(self) -> tuple[DistributedIdMap, Ratings]:
        """The users, and seen pairs whose arrays join those of the other ranks end to end."""
        group, seen = self.group, self.model.seen
        users, pairs = group.all_gather(np.array([[seen.num_users, len(seen)]]))[0].T
        indptr = seen.indptr[bool(group.rank) :] + pairs[: group.rank].sum()
        indices = seen.indices.astype(index_type(seen.num_items), copy=False)
        ids = DistributedIdMap(group, seen.user_map.values, np.append(0, np.cumsum(users)))
        return ids, dataclasses.replace(seen, indptr=indptr, indices=indices)

    def gather(self) -> Recommender:
        model, group = self.model, self.group
        if group.size == 1:
            return model
        names, (users, seen) = ("users", "items", "user_biases", "item_biases"), self._joinable()
        joined = {name: group.all_gather(getattr(model.factors, name))[0] for name in names}
        indptr, indices = group.all_gather(seen.indptr)[0], group.all_gather(seen.indices)[0]
        factors = dataclasses.replace(model.factors, **joined)
        seen = Ratings(users.gathered(), seen.item_map, indptr, indices, None)
        return Recommender(factors, seen, model.objective, model.noise, model.record())

    def save(self, folder: Folder) -> None:
        users, seen = self._joinable()
        with distributed_save(self.group, folder, storage.KIND) as writer:
            storage.write(writer, self.model.factors, seen, with_item_ids=self.group.rank == 0)
            writer.meta.update(self.model.meta())
            writer.meta["user_ids"]["count"] = len(users)
