import inspect
import operator
import pydoc
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest

import graphmill as gm
from graphmill.base.arrays import stable_order
from graphmill.base.errors import quote, require
from graphmill.base.settings import DeviceSetting, JobSettings, parse_size, setting


@dataclass(frozen=True, kw_only=True)
class Example(DeviceSetting, JobSettings):
    """An example."""

    dim: int = setting(8, "Width.", at_least=1, at_most=64)
    rate: float | None = setting(None, "", above=0)
    order: Literal[1, 2, "both"] = setting(2, "")
    biases: bool = setting(True, "")


def test_values_take_their_declared_types():
    example = Example(dim=np.int64(3), rate=1, order="1", biases=np.False_, threads=3)
    stored = example.stored_values()
    assert stored == {"seed": 0, "dim": 3, "rate": 1.0, "order": 1, "biases": False}
    assert [type(value) for value in stored.values()] == [int, int, float, int, bool]
    assert Example.from_stored(stored | {"from_a_later_release": 1}, threads=3) == example


@pytest.mark.parametrize(
    ("name", "value", "wanted"),
    [
        ("dim", 0, "at least 1"),
        ("dim", 65, "at most 64"),
        ("dim", 2.5, "a whole number"),
        ("dim", True, "a whole number"),
        ("dim", None, "a whole number"),
        ("rate", 0, "above 0"),
        ("rate", float("nan"), "a finite number"),
        ("order", 3, "one of 1, 2, both"),
        ("biases", "no", "True or False"),
        ("threads", 0, "at least 1"),
        ("seed", -1, "at least 0"),
        ("device", "tpu", "cpu"),
    ],
)
def test_a_bad_value_is_named(name, value, wanted):
    with pytest.raises(gm.InputError, match=f"{name} is .*{wanted}"):
        Example(**{name: value})


def test_repr_shows_what_was_changed_and_help_shows_everything():
    assert repr(Example(dim=3, biases=True, seed=1)) == "Example(seed=1, dim=3)"
    assert Example.__doc__.startswith("An example.\n\nSettings:\n    dim=8: Width.\n")
    assert "    threads=None: Threads to use" in Example.__doc__


def test_sizes():
    sizes = [parse_size(size, "size") for size in (7, "7", "200M", "1.5 GiB", "2kb")]
    assert sizes == [7, 7, 200 << 20, 3 << 29, 2048]
    for size in (-1, "lots", None):
        with pytest.raises(gm.InputError, match="must be a size"):
            parse_size(size, "size")


def test_quoted_text_cannot_steer_a_terminal():
    assert quote("\x1b[2Jé\n") == '"\\x1b[2Jé\\n"'


def test_a_missing_extra_names_its_install_command():
    with pytest.raises(ImportError, match=r'pip install "\.\[eval\]"'):
        require("no_such_module", "eval")


@pytest.mark.parametrize("largest", [5, 2**62])
def test_stable_order(largest):
    keys = np.random.default_rng(0).choice([0, 1, 3, largest], 500)
    np.testing.assert_array_equal(stable_order(keys), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize(
    "name",
    [
        "ClickModel.predict",
        "ClickTrainer.fit",
        "EmbeddingTable",
        "MatrixFactorization.fit",
        "convert_graph",
        "evaluate",
        "generate_graph",
        "partition_graph",
        "random_walks",
        "read_graph",
        "read_ratings",
        "write_report",
    ],
)
def test_a_function_lists_its_keywords_and_refuses_a_slip_in_its_own_name(name):
    function = operator.attrgetter(name)(gm)
    parameters, text = inspect.signature(function).parameters, pydoc.render_doc(function)
    last = list(parameters.values())[-1]
    assert last.kind == last.KEYWORD_ONLY and f"    {last.name}={last.default!r}: " in text
    with pytest.raises(TypeError, match=rf"^{name}\(\) .*Did you mean '{last.name}'"):
        function(**{last.name + "s": 1})


def test_a_setting_that_could_only_be_refused_is_not_offered(cli):
    assert "--device" not in cli("ctr", "--help").out
    for function, name in [
        (gm.ClickTrainer, "device"),
        (gm.ClickTrainer.fit, "columns"),
        (gm.random_walks, "group"),
    ]:
        assert name not in inspect.signature(function).parameters
