"""What every trainer promises, on threads, on a GPU, on ranks, and on ranks with GPUs."""

import dataclasses
import functools
import signal
from unittest import mock

import numpy as np
import pytest

import graphmill as gm
from graphmill.training import loop
from graphmill.training.settings import GpuTrainingSettings
from tests.shim.plugin import installed_if
from tests.training.planted import CASES, FIRST, LAST, Clicks

# One of each kernel and layout, for the places where a run takes longer.
VARIED = ["deepwalk", "line-both", "cbow", "ratings", "bpr", "als", "links", "fm"]
ON_GPU = [name for name in CASES if isinstance(CASES[name].trainer, GpuTrainingSettings)]
PLACES = [
    *((name, 1, "cpu") for name in CASES),
    *((name, 3, "cpu") for name in VARIED),
    *((name, 1, "shim") for name in ON_GPU if name in VARIED),
    *(pytest.param((n, 1, "shim"), marks=pytest.mark.slow) for n in ON_GPU if n not in VARIED),
    *((name, 2, "shim") for name in ("deepwalk", "ratings")),
    *(pytest.param((name, 1, "gpu"), marks=pytest.mark.gpu) for name in ON_GPU),
    *(pytest.param((name, 2, "gpu"), marks=pytest.mark.gpu) for name in ("deepwalk", "ratings")),
]
REPEATABLE = [place for place in PLACES if place[-1] == "cpu"]


def fit(group, name, device, groups, settings, interrupt, arguments):
    """Gives the model's weights, or the history if it was saved, or None if it was stopped."""
    case, rounds, train_round = CASES[name], [], loop._Loop._train_round

    def interrupting(self):
        if self.checkpoints is None:  # a trial of tuning
            return train_round(self)
        self.round_size = 1
        rounds.append(None)
        if len(rounds) == 2 and (group is None or group.rank == group.size - 1):
            signal.raise_signal(signal.SIGINT)
        return train_round(self)

    settings = settings | ({} if device == "cpu" else {"device": "cuda"})
    chosen = interrupting if interrupt else train_round
    with installed_if(device == "shim"), mock.patch.object(loop._Loop, "_train_round", chosen):
        trainer = dataclasses.replace(case.trainer, group=group, **settings)
        try:
            result = trainer.fit(case.data(groups), **arguments)
        except KeyboardInterrupt:
            return None
    return result if "save_to" in arguments else case.weights(result)


@dataclasses.dataclass
class Place:
    name: str
    size: int
    device: str
    ranks: object

    @property
    def case(self):
        return CASES[self.name]

    def fit(self, groups=range(8), settings=None, interrupt=False, **arguments):
        """What `fit` gives, which must be the same on every rank."""
        given = self.name, self.device, groups, settings or {}, interrupt, arguments
        first, *others = (
            self.ranks(self.size, fit, *given) if self.size > 1 else [fit(None, *given)]
        )
        for other in others:
            np.testing.assert_equal(other, first)
        return first


@pytest.fixture
def place(request):
    name, size, device = request.param
    if device == "shim":
        request.getfixturevalue("shim_can_run")
    return Place(name, size, device, request.getfixturevalue("ranks") if size > 1 else None)


at = functools.partial(
    pytest.mark.parametrize, "place", indirect=True, ids=lambda each: "-".join(map(str, each))
)


@at(PLACES)
def test_the_planted_answer_is_found_saved_and_kept_by_a_warm_start(place, tmp_path):
    case, history = place.case, place.fit(save_to=tmp_path / "whole")
    whole = gm.load(tmp_path / "whole", verify=True)
    assert case.quality(whole) > 0.95
    assert whole.history == history and history[-1]["samples"] > 0
    whole.save(tmp_path / "copy")
    np.testing.assert_array_equal(case.weights(gm.load(tmp_path / "copy")), case.weights(whole))

    # The new data lacks two groups, and the older model two others.
    older = case.trainer.fit(case.data(FIRST))
    older.save(tmp_path / "older")
    place.fit(LAST, init=tmp_path / "older", save_to=tmp_path / "newer")
    newer = gm.load(tmp_path / "newer")
    assert case.quality(newer) > 0.9
    # A click model's every prediction moves with its bias, and ALS solves every vector anew.
    if not isinstance(case, Clicks) and place.name != "als":
        np.testing.assert_allclose(*(case.weights(m, range(2)) for m in (newer, older)), rtol=1e-6)


@at(REPEATABLE)
def test_a_seed_gives_one_model_on_any_threads_and_across_a_stop(place, tmp_path):
    def settings(threads, seed=0):
        epochs = min(place.case.trainer.epochs + 1, 3)
        return {"deterministic": True, "threads": threads, "seed": seed, "epochs": epochs}

    unbroken = place.fit(settings=settings(1))
    assert place.fit(settings=settings(2), interrupt=True, checkpoint=tmp_path) is None
    resumed = place.fit(settings=settings(5), checkpoint=tmp_path, resume=True)
    np.testing.assert_array_equal(resumed, unbroken)
    assert not np.array_equal(place.fit(settings=settings(1, seed=1)), unbroken)


@at([place for place in PLACES if place[1:] != (1, "cpu")])
@pytest.mark.parametrize("stopped", ["here", "on the CPU"])
def test_a_checkpoint_passes_between_devices_and_numbers_of_ranks(place, stopped, tmp_path):
    places = [place, Place(place.name, 1, "cpu", None)]
    first, second = places if stopped == "here" else places[::-1]
    assert first.fit(interrupt=True, checkpoint=tmp_path / "checkpoints") is None
    history = second.fit(checkpoint=tmp_path / "checkpoints", resume=True, save_to=tmp_path / "m")
    assert len(history) == place.case.trainer.epochs
    assert place.case.quality(gm.load(tmp_path / "m")) > 0.95
