"""The settings of a click model's training."""

from dataclasses import dataclass
from typing import Any, Literal

from graphmill.base.errors import InputError, option
from graphmill.base.settings import MAX_DIM, setting
from graphmill.table.optimizers import Adagrad
from graphmill.table.table import EmbeddingTable
from graphmill.training.settings import TrainingSettings

MOST_EPOCHS, USUAL_RATE = 30, 0.3


@dataclass(frozen=True, kw_only=True)
class ClickSettings(TrainingSettings):
    method: Literal["fm", "lr"] = setting("fm", "Factorisation machine, or logistic regression.")
    rank: int | None = setting(
        None,
        "Length of a feature's vector (fm). By default 31, and 15 for a long log with over a "
        "million features.",
        at_least=1,
        at_most=MAX_DIM - 1,
    )
    epochs: int | None = setting(  # type: ignore[assignment]
        None,
        "Passes over the log. By default up to 30, stopping when held-out rows show that another "
        "would not help.",
        at_least=1,
    )
    learning_rate: float | None = setting(
        None,
        "Adagrad's learning rate. By default the best on held-out rows, and 0.3 for a very long "
        "log with many features.",
        above=0,
        at_most=1e9,
    )
    regularization: float | None = setting(
        None,
        "L2 penalty on a vector, each time it is used (fm). By default the best on held-out rows.",
        at_least=0,
        at_most=1e9,
    )
    batch_size: int | None = setting(
        None,
        "Rows in a step. By default 256, and more for a long log, so that threads can share it.",
        at_least=1,
        at_most=1 << 20,
    )
    validation: float | None = setting(
        None,
        "Share of the rows to hold out for early stopping; 0 for none. By default a tenth, up to "
        "20,000 rows, unless the epochs are given.",
        at_least=0,
        at_most=0.5,
    )
    order: Literal["shuffled", "time"] = setting(
        "shuffled", "With time, the log is validated on its last rows, and ends on them."
    )
    negative_rate: float | None = setting(
        None,
        "The share of its rows without a click that the log kept; predictions correct for it. By "
        "default 1, or that of the model that training starts from.",
        above=0,
        at_most=1,
    )
    min_count: int = setting(
        1, "Ignore a feature until it has been met this often.", at_least=1, at_most=2**31
    )
    max_memory: int | str | None = setting(
        None, "Forget the least recent features beyond this size, such as 8G."
    )
    deterministic: bool = setting(
        True, "Every run is, at any thread count.", stored=False, on_command_line=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method == "lr" and self.rank is not None:
            raise InputError(
                f"{option('rank')} does not apply to {option('method', 'lr')}. Leave it out."
            )
        self.new_table(None)  # checks the settings that it is given

    def new_table(self, group: Any) -> EmbeddingTable:
        # The large epsilon keeps a feature's first step in proportion to its gradient.
        return EmbeddingTable(
            (self.rank or 1) + 1 if self.method == "fm" else 1,
            Adagrad(self.learning_rate or USUAL_RATE, epsilon=1.0),
            initial_scale=0.05 if self.method == "fm" else 0.0,
            seed=self.seed,
            threads=self.threads,
            min_count=self.min_count,
            max_memory=self.max_memory,
            group=group,
        )
