"""What any release stored opens, whole, in this one."""

import json
import shutil

import numpy as np
import pytest

import graphmill as gm
from graphmill import loading
from graphmill.io import store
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


@pytest.mark.parametrize("name", saves.TRAINED)
@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_released_checkpoint_resumes(folder, name, tmp_path):
    copy = shutil.copytree(folder / f"{name}-checkpoints", tmp_path / "checkpoints")
    history = saves.train(name, copy, epochs=3).history
    assert len(history) == 3 and history[:2] == gm.load(folder / name).history
