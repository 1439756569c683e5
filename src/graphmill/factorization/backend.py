"""What a device must do to train, in one process or in a group, and the choice of device."""

import contextlib
from typing import Protocol

from graphmill.base.arrays import Array
from graphmill.base.errors import option
from graphmill.factorization.blocks import ItemLayout, Step
from graphmill.factorization.cpu import CpuFactorization
from graphmill.factorization.cuda import CudaFactorization
from graphmill.factorization.objective import SgdRule
from graphmill.factorization.ratings import Ratings
from graphmill.factorization.settings import FactorizationSettings
from graphmill.kernels.cuda.device import gpu_of
from graphmill.training.device_rows import DeviceMemory


class FactorizationBackend(Protocol):
    """Holds the ratings as its kernels take them. The factors are the job's."""

    @property
    def device(self) -> DeviceMemory: ...

    def train(self, step: Step) -> Array:
        """For each band: the ratings trained, a sum of losses, and the terms in that sum."""


def make_backend(
    settings: FactorizationSettings, rule: SgdRule, ratings: Ratings, layout: ItemLayout
) -> FactorizationBackend:
    if (gpu := gpu_of(settings.device)) is None:
        return CpuFactorization(settings, rule, ratings, layout)
    with explaining_memory(gpu):
        return CudaFactorization(settings, rule, ratings, layout, gpu)


def explaining_memory(device: DeviceMemory) -> contextlib.AbstractContextManager[None]:
    remedy = f"Lower {option('rank')}, or use more GPUs, or {option('device', 'cpu')}."
    return device.memory_for("the ratings and their factors", remedy)
