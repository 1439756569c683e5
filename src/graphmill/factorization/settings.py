"""The settings of matrix factorisation."""

from dataclasses import dataclass
from typing import Literal

from graphmill.base.errors import InputError, option
from graphmill.base.settings import MAX_DIM, setting
from graphmill.training.settings import GpuTrainingSettings

# On a GPU, a warp holds up to five rows in registers.
_WIDEST_ON_GPU = 1024
# Where they are neither given nor tuned: from a random start, and to update a model.
USUAL_EPOCHS, UPDATE_EPOCHS = 20, 10


@dataclass(frozen=True, kw_only=True)
class FactorizationSettings(GpuTrainingSettings):
    rank: int = setting(
        100, "Length of each user's and item's vector.", at_least=1, at_most=MAX_DIM
    )
    epochs: int | None = setting(  # type: ignore[assignment]  # settled before the loop runs
        None, f"Passes over the data; by default tuned, or {USUAL_EPOCHS} for BPR.", at_least=1
    )
    loss: Literal["squared", "bpr"] | None = setting(
        None, "squared predicts ratings; bpr ranks clicks. By default, bpr for counts and clicks."
    )
    biases: bool = setting(True, "Learn an offset for each user and item.")
    optimizer: Literal["adagrad", "sgd"] = setting(
        "adagrad", "adagrad shrinks each user's and item's step as it learns; sgd keeps it."
    )
    learning_rate: float | None = setting(
        None, "The first step's size; by default, one that suits the optimizer.", above=0
    )
    regularization: float | None = setting(
        None, "L2 penalty for each rating; by default, tuned.", at_least=0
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
        if self.device != "cpu" and self.rank > _WIDEST_ON_GPU:
            raise InputError(
                f"{option('rank')} is {self.rank}, but a GPU trains at most {_WIDEST_ON_GPU}. "
                f"Use {option('device', 'cpu')}."
            )
