"""The table's modules beside torch's own, which torch's optimisers step."""

import copy
import io
import runpy
from pathlib import Path

import numpy as np
import pandas
import pytest

import graphmill as gm

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from graphmill.interop.torch import Embedding, EmbeddingBag  # noqa: E402

ALL = torch.arange(12)


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On tensors this small, torch's threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def rows_of(table):
    return torch.from_numpy(table.pull(ALL))


def test_two_lookups_in_one_step_take_one_adam_step():
    torch.manual_seed(0)
    table = gm.EmbeddingTable(5, gm.Adam(0.1), initial_scale=1.0)
    ours = Embedding(table), EmbeddingBag(table)
    theirs = torch.nn.Embedding(12, 5), torch.nn.EmbeddingBag(12, 5)
    theirs[0].weight = theirs[1].weight = torch.nn.Parameter(rows_of(table))
    optimizer = torch.optim.Adam(theirs[0].parameters(), 0.1)
    for _ in range(4):
        keys, bags = torch.randperm(12).reshape(3, 4), torch.randint(12, (3, 2))
        for single, pooled in (ours, theirs):
            (single(keys).sin().sum(1) * pooled(bags) + single(bags[:, 0]) ** 2).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(rows_of(table), theirs[0].weight.data, atol=1e-4, rtol=1e-4)
    assert (table.state(ALL)["steps"] == 4).all()


@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
@pytest.mark.parametrize("last", [False, True])
def test_bags_equal_torch(mode, weighted, last):
    table = gm.EmbeddingTable(5, gm.SGD(1.0), initial_scale=1.0)
    options = {"mode": mode, "include_last_offset": last}
    theirs = torch.nn.EmbeddingBag.from_pretrained(rows_of(table), freeze=False, **options)
    keys, offsets = torch.tensor([3, 3, 1, 7, 0, 3]), torch.tensor([0, 2, 2, 5] + [6] * last)
    results = []
    for module in (EmbeddingBag(table, **options), theirs):
        weights = torch.linspace(-1, 2, 6, requires_grad=True) if weighted else None
        (out := module(keys, offsets, weights)).square().sum().backward()
        results.append((out, weights.grad if weighted else None))
    torch.testing.assert_close(*results)
    torch.testing.assert_close(rows_of(table), theirs.weight.data - theirs.weight.grad)


def test_weights_of_a_mean_get_their_gradient():
    module = EmbeddingBag(gm.EmbeddingTable(3, initial_scale=1.0), "mean").eval()
    rows, weights = rows_of(module.table), torch.ones(2, 6, requires_grad=True)
    module(ALL.reshape(2, 6), per_sample_weights=weights).sum().backward()
    torch.testing.assert_close(weights.grad, rows.sum(1).reshape(2, 6) / 6)
    assert (rows_of(module.table) == rows).all()


def test_weights_get_the_gradient_of_the_rows_that_they_met():
    module = EmbeddingBag(gm.EmbeddingTable(3, gm.SGD(1.0), initial_scale=1.0), "sum")
    rows, weights = rows_of(module.table), torch.ones(12, requires_grad=True)
    waiting = module(ALL, [0], weights)
    module(ALL, [0]).sum().backward()
    waiting.sum().backward()
    torch.testing.assert_close(weights.grad, rows.sum(1))


def test_an_array_of_weights_may_be_reused_before_backward():
    module = EmbeddingBag(gm.EmbeddingTable(1, gm.SGD(1.0), initial_scale=0), "sum")
    out = module(torch.tensor([1, 2]), [0], weights := torch.ones(2).numpy())
    weights[:] = 5
    out.sum().backward()
    assert module.table.pull([1, 2]).tolist() == [[-1], [-1]]


def test_eval_and_no_grad_change_nothing():
    module = Embedding(gm.EmbeddingTable(3))
    known = module(torch.tensor([-1])).detach()
    for off in (torch.no_grad, torch.inference_mode):
        with off():
            assert not module(torch.tensor([5])).any()
    out = module.eval()(torch.tensor([-1, 6]))
    (out * torch.ones(3, requires_grad=True)).sum().backward()
    assert torch.equal(module(torch.tensor([-1, 6])), torch.cat([known, torch.zeros(1, 3)]))
    assert list(module.table) == [2**64 - 1]


def test_rows_that_await_backward_are_spared_and_then_released():
    module = Embedding(table := gm.EmbeddingTable(1, gm.SGD(1.0), max_rows=3, initial_scale=0))
    waiting, dropped = module(torch.tensor([1])), module(torch.tensor([2]))
    del dropped
    for key in range(10, 15):
        table.pull([key])
    assert list(table) == [1, 13, 14]
    waiting.sum().backward()
    assert table.pull(1, create=False) == -1
    table.pull([15])
    assert list(table) == [13, 14, 15]


def test_a_failed_backward_changes_no_row_and_leaves_nothing_behind():
    module = Embedding(table := gm.EmbeddingTable(1, gm.SGD(1.0), initial_scale=0))
    first, second = module(torch.tensor([1])), module(torch.tensor([2]))
    first.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (first + second).sum().backward()
    with pytest.raises(gm.InputError, match="NaN"):
        (module(torch.tensor([1])) + module(torch.tensor([2])) * torch.nan).sum().backward()
    out = module(keys := torch.tensor([3]))
    keys[0] = 1  # as a loader may
    out.sum().backward()
    assert table.pull([1, 2, 3]).tolist() == [[0], [0], [-1]]


def test_clicks_reach_the_click_rule():
    module = Embedding(gm.EmbeddingTable(3, gm.ClickRule()))
    keys = torch.tensor([1, 2])
    (module(keys, click=torch.tensor([1, 0]), slot=4) + module(keys + 1)).sum().backward()
    state = module.table.state([1, 2, 3])
    assert (state["show"].tolist(), state["click"].tolist()) == ([1, 2, 1], [1, 0, 0])
    assert state["slot"][[0, 2]].tolist() == [4, 0]


@pytest.mark.parametrize("rule", [gm.Adam(), gm.ClickRule(threshold=0)])
def test_state_dict_goes_through_a_file(rule):
    def model(dim=3):
        table = gm.EmbeddingTable(dim, rule, max_rows=50, min_count=2)
        return torch.nn.Sequential(Embedding(table), torch.nn.Linear(3, 1))

    trained, fresh, keys = model(), model(), torch.tensor([-1, -1, 4, 4, 9])
    trained(keys).sum().backward()
    fresh(torch.tensor([77, 77]))
    torch.save(trained.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    fresh.load_state_dict(state)
    twin = copy.deepcopy(trained)
    for each in (trained, fresh, twin):
        each(keys).sum().backward()
    for each in (fresh, twin):
        torch.testing.assert_close(each.state_dict(), trained.state_dict(), atol=0, rtol=0)
    assert list(fresh[0].table) == [4, 9, 2**64 - 1]
    with pytest.raises(RuntimeError, match="rows"):
        model(dim=4).load_state_dict(state)
    with pytest.raises(RuntimeError, match="Missing key"):
        fresh.load_state_dict({name: state[name] for name in ("1.weight", "1.bias")})
    assert len(fresh[0].table) == 3


@pytest.mark.parametrize("freeze", ["module", "parameters"])
def test_a_frozen_module_changes_nothing_but_its_twin_trains(freeze):
    table = gm.EmbeddingTable(1, gm.SGD(1.0), initial_scale=0)
    table.assign([1], [[2.0]])
    frozen, twin = Embedding(table), Embedding(table)
    for each in [frozen] if freeze == "module" else frozen.parameters():
        each.requires_grad_(False)
    (frozen([1, 2]).sum() + twin([3]).sum()).backward()
    assert list(table) == [1, 3] and table.pull([1, 3]).tolist() == [[2], [-1]]


@pytest.mark.parametrize("mode", [None, "mean", "sum", "max", "weighted"])
@pytest.mark.parametrize("padding", [0, 3])
def test_padding_equals_torch(mode, padding):
    table = gm.EmbeddingTable(4, gm.SGD(1.0), initial_scale=1.0)
    rows = rows_of(table).index_fill(0, torch.tensor(padding), 0)
    table.remove([padding])
    options = {"mode": mode.replace("weighted", "sum")} if mode else {}
    options["padding_idx"] = padding
    ours = (EmbeddingBag if mode else Embedding)(table, **options)
    theirs = getattr(torch.nn, type(ours).__name__).from_pretrained(rows, False, **options)
    keys, results = torch.tensor([[5, 0, 0], [0, 0, 0], [3, 7, 7], [3, 3, 3]]), []
    for module in (ours, theirs):
        weights = torch.linspace(-1, 2, 12).reshape(4, 3).requires_grad_()
        given = {"per_sample_weights": weights} if mode == "weighted" else {}
        (out := module(input=keys, **given)).sin().sum().backward()
        results.append((out, weights.grad))
    torch.testing.assert_close(*results)
    assert padding not in table
    found = torch.from_numpy(table.pull(ALL, create=False))
    torch.testing.assert_close(found, theirs.weight.data - theirs.weight.grad)


def test_padding_is_no_show():
    module = EmbeddingBag(gm.EmbeddingTable(2, gm.ClickRule()), padding_idx=-1)
    module([[-1, 4], [5, -1]], click=[[1, 0], [1, 1]]).sum().backward()
    assert list(module.table) == [4, 5] and module.table.state([4, 5])["click"].tolist() == [0, 1]


def test_text_keys_are_hashed_by_fnv_1a():
    def fnv(text):
        key = 0xCBF29CE484222325
        for byte in text.encode():
            key = (key ^ byte) * 0x100000001B3 % 2**64
        return key

    words = [["ann", "Москва"], ["", "ann"]]
    module = EmbeddingBag(gm.EmbeddingTable(2, initial_scale=1.0), "sum", padding_idx="")
    out = module(words)
    assert set(module.table) == {fnv("ann"), fnv("Москва")}
    assert out[1].tolist() == module.table.pull(fnv("ann")).tolist()
    for given in (np.array(words), np.array(words, object), pandas.DataFrame(words)):
        assert torch.equal(module(given), out)
    for wrong in (["a", 1], ["a", None], ["a", float("nan")], ["\ud800"], [["a"], ["b", "c"]]):
        with pytest.raises(gm.InputError, match="where text is expected"):
            module(wrong)
    with pytest.raises(gm.InputError, match="keys are text"):
        Embedding(module.table, padding_idx=0)(words)
    with pytest.raises(gm.InputError, match="hash_keys"):
        module.table.pull(["ann"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints_change_nothing(reentrant):
    def run(wrap):
        module = Embedding(gm.EmbeddingTable(3, gm.Adam(0.1), initial_scale=1.0, min_count=2))
        hidden = torch.ones(3, requires_grad=True)
        for keys in ([1, 1, 2, 2], [2, 1, 1, 9]):
            hidden = wrap(lambda hidden, keys=keys: (module(keys) + hidden).sin().sum(0), hidden)
        (loss := hidden.sum()).backward()
        return loss, module.state_dict()

    wrapped = run(lambda *given: checkpoint(*given, use_reentrant=reentrant))
    torch.testing.assert_close(wrapped, run(lambda function, hidden: function(hidden)))


def test_asking_autograd_for_gradients_takes_no_step():
    module = Embedding(gm.EmbeddingTable(1, gm.SGD(1.0), initial_scale=0))
    torch.autograd.grad(module([1]).sum(), list(module.parameters()))
    assert module.table.pull(1) == 0


def test_a_shared_table_is_stored_once():
    def model():
        table = gm.EmbeddingTable(3, initial_scale=1.0)
        return torch.nn.ModuleDict({name: Embedding(table) for name in "abc"})

    first, second = model(), model()
    first["c"](ALL)
    kept, state = first.state_dict(), first.state_dict()
    assert [name for name in state if name.endswith("rows")] == ["a.table.rows"]
    second.load_state_dict(kept)
    assert list(second["b"].table) == ALL.tolist()
    # In any order of the modules, and without proxies, as format 1's release stored it.
    third = model()
    third.load_state_dict({"b" + k[1:]: v for k, v in state.items() if ".table." in k})
    assert torch.equal(third["a"].eval()(ALL), first["a"](ALL))


def test_rows_follow_half_but_the_proxy_stays_float32():
    model = torch.nn.Sequential(Embedding(gm.EmbeddingTable(3)), torch.nn.Linear(3, 1)).half()
    assert [each.dtype for each in model.parameters()] == [torch.float32, torch.half, torch.half]
    model(ALL).sum().backward()
    assert model[0](ALL).dtype == torch.half


def test_averaging_a_table_that_trains_is_refused():
    module = Embedding(gm.EmbeddingTable(3))
    with pytest.raises(gm.InputError, match="dense part"):
        torch.optim.swa_utils.AveragedModel(torch.nn.Sequential(module))
    torch.optim.swa_utils.AveragedModel(module.requires_grad_(False))


@pytest.mark.parametrize("real", [False, True])
def test_the_deepfm_example_learns(real, request, monkeypatch, capsys):
    folder = request.getfixturevalue("data") / "criteo" if real else None
    files = [str(folder / f"sample.{part}.gz") for part in ("train", "holdout")] if real else []
    monkeypatch.setattr("sys.argv", ["deepfm.py", *files])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "deepfm.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > (0.72 if real else 0.88)


@pytest.mark.parametrize(
    ("last", "message"), [(False, "start of each bag"), (True, "one entry more")]
)
def test_wrong_offsets_are_explained_in_the_modules_own_form(last, message):
    with pytest.raises(gm.InputError, match=message):
        EmbeddingBag(gm.EmbeddingTable(2), include_last_offset=last)(["a", "b", "c"], [0, 2, 4])


def test_a_state_cast_to_half_is_told_the_type_that_is_wanted():
    module = Embedding(gm.EmbeddingTable(2))
    with pytest.raises(RuntimeError, match=r"are float16 \(5,\), but must be int64 \(5,\)"):
        module.load_state_dict({name: each.half() for name, each in module.state_dict().items()})
