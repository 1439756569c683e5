"""The command's choice between ALS and SGD: by an option, else an earlier run, else the data."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from graphmill.base.errors import InputError, option
from graphmill.base.messages import log
from graphmill.base.settings import Settings, setting, settings_of
from graphmill.factorization.als.trainer import ALS
from graphmill.factorization.dataset import Dataset
from graphmill.factorization.fitting import (
    RecommenderShard,
    RecommenderTrainer,
)
from graphmill.factorization.model import Recommender
from graphmill.factorization.trainer import MatrixFactorization
from graphmill.training.settings import TrainingSettings
from graphmill.training.trainer import FitRequest

Method = Literal["als", "sgd"]


@dataclass(frozen=True, kw_only=True)
class MethodOption(Settings):
    method: Method | None = setting(
        None, "als ranks items, and sgd predicts ratings; by default, als for counts and clicks."
    )


def trainer_for(method: Method | None, given: dict[str, Any]) -> RecommenderTrainer:
    """`given` are the settings that were typed. One that only one method has names that method."""
    given = {name: value for name, value in given.items() if (name, value) != ("device", "cpu")}
    wishes = {method: option("method", method)} if method else {}
    for name in given:
        if name not in settings_of(ALS):
            wishes.setdefault("sgd", option(name))
        elif name not in settings_of(MatrixFactorization):
            wishes.setdefault("als", option(name))
    if len(wishes) > 1:
        raise InputError(
            f"{wishes['als']} is for ALS, but {wishes['sgd']} is for SGD. Leave one of them out."
        )
    if wishes:
        return ALS(**given) if "als" in wishes else MatrixFactorization(**given)
    MatrixFactorization(**given)  # a bad value is refused before any data is read
    running = {field.name for field in fields(TrainingSettings)} & given.keys()
    return _ByTheData(given=given, **{name: given[name] for name in running})


@dataclass(frozen=True, kw_only=True)
class _ByTheData(RecommenderTrainer):
    given: dict[str, Any]

    reads_times = None

    def train_on(self, data: Dataset, request: FitRequest[Recommender]) -> RecommenderShard:
        if saved := request.checkpoint_to_resume():
            uses_als = saved.meta.get("trainer") == "ALS"
        elif request.init is not None:
            uses_als = request.init.settings["method"] == ALS.method
        else:
            uses_als = data.ratings.kind != "ratings"
            how = "ALS learns to rank items" if uses_als else "SGD learns to predict them"
            log.info(f"These are {data.ratings.kind}, so {how}.")
        return (ALS if uses_als else MatrixFactorization)(**self.given).train_on(data, request)
