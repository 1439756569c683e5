"""What every trainer has: the loop's settings, and the checks with which `fit` begins."""

import os
from dataclasses import dataclass
from typing import Any, TypeVar

from graphmill.base.errors import InputError, option, printable, quote
from graphmill.base.paths import as_path
from graphmill.base.settings import DeviceSetting, GroupSetting, JobSettings, setting
from graphmill.cluster.group import Group
from graphmill.io.store import Folder, check_destination
from graphmill.kernels.cuda.card import open_card
from graphmill.training.model import Model

Trained = TypeVar("Trained", bound=Model)


@dataclass(frozen=True, kw_only=True)
class Trainer(GroupSetting, JobSettings):
    """A trainer declares `epochs` again with its own default."""

    epochs: int = setting(1, "Passes over the data.", at_least=1)
    deterministic: bool = setting(False, "Give the same result at any thread count, more slowly.")
    checkpoint_epochs: int | None = setting(
        None, "Write a checkpoint after every so many epochs.", at_least=1, stored=False
    )
    checkpoint_seconds: float = setting(
        600.0,
        "Write a checkpoint after this much training, in mid-epoch too.",
        above=0,
        stored=False,
    )
    keep_checkpoints: int = setting(1, "How many checkpoints to keep.", at_least=1, stored=False)

    def _open_device(self) -> str:
        """Checks that the device can be used, and gives its type."""
        return "cpu"

    def _begin(
        self,
        model: type[Trained],
        checkpoint: Folder | None,
        resume: bool,
        init: Any,
        save_to: Folder | None,
    ) -> Trained | None:
        """Checks `fit`'s arguments before any data is read, and opens the model `init`."""
        group = Group._of(self.group)
        with group._together():
            _check_folders(checkpoint, resume, save_to, model._kind)
            device = self._open_device()
            older = model._open(init) if isinstance(init, str | os.PathLike) else init
            if older is not None and not isinstance(older, model):
                raise InputError(
                    f"init is {quote(older)}, but must be a gm.{model.__name__} or its folder."
                )
            if older is not None:
                older._verify()
        given = {"init": init is not None, "save_to": save_to is not None}
        group._agree(self._stored() | given | {"device": device})
        return older


@dataclass(frozen=True, kw_only=True)
class GpuTrainer(DeviceSetting, Trainer):
    """A trainer that has CUDA kernels too."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.device != "cpu" and self.deterministic:
            raise InputError(
                f"{option('deterministic', True)} needs {option('device', 'cpu')}: on a GPU the "
                "order of updates varies."
            )

    def _open_device(self) -> str:
        if self.device != "cpu":
            open_card(self.device)
        return self.device.partition(":")[0]


def _check_folders(checkpoint: Any, resume: bool, save_to: Any, kind: str) -> None:
    for name, folder in (("checkpoint", checkpoint), ("save_to", save_to)):
        if folder is not None and not isinstance(folder, str | os.PathLike):
            raise InputError(f"{name} is {quote(folder)}, but must name a folder.")
    if resume and checkpoint is None:
        raise InputError("resume=True needs the folder to resume from. Pass checkpoint= too.")
    if save_to is None:
        return
    check_destination(save_to, kind)
    if checkpoint is not None and as_path(checkpoint).resolve() == as_path(save_to).resolve():
        raise InputError(
            f"checkpoint and save_to are both {printable(save_to)}. Give each its own folder."
        )
