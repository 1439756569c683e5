"""What any release stored opens, whole, in this one."""

import json
import shutil

import numpy as np
import pytest

import graphmill as gm
from graphmill import loading, store
from graphmill.table.optimizers import OPTIMIZERS
from tests.released import saves

FORMATS = sorted(saves.HERE.glob("format-*"))
SAVES = [path for folder in FORMATS for path in sorted(folder.iterdir()) if store.is_store(path)]


def test_the_current_format_has_a_save_of_every_kind():
    current = [path for path in SAVES if path.parent.name == f"format-{store.FORMAT}"]
    assert {store.open_store(path).kind for path in current} == set(loading._CLASS_OF_KIND)


@pytest.mark.parametrize("path", SAVES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_released_save_opens_whole(path):
    expected = json.loads((path.parent / "expected.json").read_text())[path.name]
    seen = saves.seen_in(gm.load(path, verify=True))
    for name, value in expected.items():
        if np.asarray(value).dtype.kind == "f":
            np.testing.assert_allclose(seen[name], value, rtol=1e-5, atol=1e-7, equal_nan=False)
        else:
            assert seen[name] == value, name


@pytest.mark.parametrize(
    "path",
    sorted(saves.HERE.glob("format-*/*-checkpoints")),
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_a_released_checkpoint_resumes(path, tmp_path):
    name = path.name.removesuffix("-checkpoints")
    copy = shutil.copytree(path, tmp_path / "checkpoints")
    before = store.open_store(next(copy.glob("checkpoint-*"))).meta["cursor"]["history"]
    history = saves.train(name, copy, epochs=3).history
    assert len(history) == 3 and history[:2] == before


def test_optimizers_keep_the_names_that_saves_hold():
    assert set(OPTIMIZERS) >= {"SGD", "Adagrad", "Adam", "FTRL", "ClickRule"}


def test_a_released_pickle_of_a_torch_model_trains():
    torch = pytest.importorskip("torch")
    model = torch.load(saves.HERE / "format-1" / "torch-model.pt", weights_only=False)
    model(torch.tensor([[7, 8]])).sum().backward()
    assert model.table.pull([7, 8]).tolist() == [[1.0], [2.0]]
