"""Tables in a training loop, beside the same loop on `torch.nn.Embedding`."""

import copy
import gc
import io
import weakref

import pytest

import graphmill as gm

torch = pytest.importorskip("torch")

from torch.nn.parallel import DistributedDataParallel  # noqa: E402
from torch.nn.utils import clip_grad_norm_, clip_grad_value_  # noqa: E402

from graphmill.interop import torch as modules  # noqa: E402

KEYS, DIM = 30, 4
START = torch.linspace(-1, 1, KEYS * DIM).reshape(KEYS, DIM).mul(37).sin()


class TwoTowers(torch.nn.Module):
    """Users have a table; candidates and histories share another."""

    def __init__(self, rule=None, **settings):
        super().__init__()
        if rule:
            users, items = (gm.EmbeddingTable(DIM, rule, **settings) for _ in range(2))
            for table in (users, items):
                table.assign(range(KEYS), START)
            self.user, self.item = modules.Embedding(users), modules.Embedding(items)
            self.history = modules.EmbeddingBag(items)
        else:
            self.user, self.item = (
                torch.nn.Embedding.from_pretrained(START.clone(), False) for _ in range(2)
            )
            self.history = torch.nn.EmbeddingBag(KEYS, DIM)
            self.history.weight = self.item.weight
        torch.manual_seed(0)
        self.dense = torch.nn.Linear(DIM, DIM)

    def forward(self, keys):
        query = self.dense(self.user(keys[:, 0]) + self.history(keys[:, 2:])).tanh()
        return (query * self.item(keys[:, 1])).sum(1)

    def results(self):
        rows = [
            each.weight.data if hasattr(each, "weight") else each.table.pull(range(KEYS))
            for each in (self.user, self.item)
        ]
        return [torch.as_tensor(each).cpu() for each in (*rows, self.dense.weight.data)]

    def optimizers(self, kind=torch.optim.SGD, all_parameters=True, **options):
        if hasattr(self.user, "weight"):
            sparse = kind([self.user.weight, self.item.weight], 0.5)
            return torch.optim.Adam(self.dense.parameters(), 0.01), sparse
        dense = (self if all_parameters else self.dense).parameters()
        return torch.optim.Adam(dense, 0.01, **options), modules.TableOptimizer(self)


def batches(count):
    return torch.randint(KEYS, (count, 12, 5), generator=torch.Generator().manual_seed(1))


def train(model, wrap=lambda model: model, rank=0, size=1, **options):
    """With accumulation, clipping, a schedule, and an overflow on one rank at the third step."""
    wrapped, optimizers = wrap(model), model.optimizers(**options)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in optimizers]
    scaler, norms = torch.amp.GradScaler("cpu", growth_interval=2), []
    for step, parts in enumerate(batches(24).split(4)):
        for part, keys in enumerate(parts):
            loss = (wrapped(keys.chunk(size)[rank]) - 1).square().mean() / 4
            scaler.scale(loss * (1e38 if (step, part, rank) == (2, 1, 0) else 1)).backward()
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        norms.append(clip_grad_norm_(model.parameters(), 0.75))
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            scaler.step(optimizer)
            optimizer.zero_grad()
            schedule.step()
        scaler.update()
    assert not norms.pop(2).isfinite() and max(norms) > 0.75 > min(norms), norms
    return *model.results(), torch.stack(norms), scaler.get_scale()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("options", [{}, {"all_parameters": False}, {"fused": True}])
def test_a_full_loop_equals_torch(options):
    assert_close(train(TwoTowers(gm.SGD(0.5)), **options), train(TwoTowers()))


def test_a_full_loop_equals_torch_when_compiled():
    found = train(TwoTowers(gm.SGD(0.5)), lambda model: torch.compile(model, backend="aot_eager"))
    assert_close(found, train(TwoTowers()))


def under_ddp(group, views):
    def wrap(model):
        return DistributedDataParallel(
            model, process_group=group.process_group, gradient_as_bucket_view=views
        )

    return train(TwoTowers(gm.SGD(0.5), group=group), wrap, group.rank, group.size)


@pytest.mark.parametrize(("size", "views"), [(2, False), (3, True)])
def test_a_full_loop_equals_torch_under_ddp(ranks, size, views):
    for found in ranks(size, under_ddp, views):
        assert_close(found, train(TwoTowers()))


def scaled(model):
    for parameter in model.parameters():
        parameter.grad *= -0.5


BETWEEN_PASSES = {
    "nothing": lambda model: None,
    "clip by value": lambda model: clip_grad_value_(model.parameters(), 0.05),
    "clip by norm": lambda model: clip_grad_norm_(model.parameters(), 0.1),
    "clip by value, then norm": lambda model: (
        clip_grad_value_(model.parameters(), 0.05),
        clip_grad_norm_(model.parameters(), 0.2),
    ),
    "clip by 1-norm": lambda model: clip_grad_norm_(model.parameters(), 1, norm_type=1),
    "clip by largest": lambda model: clip_grad_norm_(model.parameters(), 0.05, norm_type="inf"),
    "clip one table": lambda model: clip_grad_norm_(model.user.parameters(), 0.1),
    "scale by hand": scaled,
    "clear": lambda model: model.zero_grad(),
    "clear in place": lambda model: model.zero_grad(set_to_none=False),
    "freeze": lambda model: model.user.requires_grad_(False).zero_grad(),
}


@pytest.mark.parametrize("action", BETWEEN_PASSES)
def test_what_a_loop_does_to_gradients_reaches_the_table(action):
    def run(model):
        optimizers = model.optimizers()
        for step, keys in enumerate(batches(6)):  # never cleared by the optimisers
            model(keys).square().mean().backward()
            if step % 3:
                BETWEEN_PASSES[action](model)
            if step % 2:
                optimizers[1].step()
        return model.results()

    assert_close(run(TwoTowers(gm.SGD(0.5))), run(TwoTowers()))


def test_a_closure_and_a_schedule_that_cycles_the_momentum():
    def run(model):
        dense, sparse = model.optimizers(torch.optim.Adam)
        schedule = torch.optim.lr_scheduler.OneCycleLR(sparse, 0.1, total_steps=8)
        every_key = torch.arange(KEYS)[:, None].expand(-1, 5)

        def closure():
            model.zero_grad()
            model(every_key).square().mean().backward()
            clip_grad_norm_(model.parameters(), 0.1)

        for _ in range(6):
            dense.step(closure)
            sparse.step()
            schedule.step()
        return model.results()

    torch.testing.assert_close(run(TwoTowers(gm.Adam())), run(TwoTowers()), atol=1e-4, rtol=1e-4)


def test_the_rate_comes_from_the_caller_a_saved_state_or_a_new_rule():
    model = modules.Embedding(table := gm.EmbeddingTable(1, gm.SGD(1.0), initial_scale=0))
    saved = modules.TableOptimizer(model, lr=2).state_dict()
    (optimizer := modules.TableOptimizer(model)).load_state_dict(saved)
    model([1]).sum().backward()
    optimizer.step()
    assert table.pull(1) == -2 and table.optimizer == gm.SGD(1.0)
    table.optimizer = gm.SGD(5.0)
    optimizer.step()
    assert table.pull(1) == -7


@pytest.mark.parametrize("rule", [gm.Adagrad(), gm.FTRL(), gm.ClickRule(threshold=0)])
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_accumulating_equals_one_pass_by_any_rule(rule, place, gpu):
    def run(passes):
        module = modules.Embedding(gm.EmbeddingTable(3, rule, max_rows=4, device=place))
        optimizer = modules.TableOptimizer(module) if len(passes) > 1 else None
        for keys in passes:
            (module(keys) - 1).square().sum().as_subclass(torch.Tensor).backward()
        if optimizer:
            with pytest.warns(gm.GraphmillWarning, match="await a gradient"):
                module.table.pull([50])  # evicts no row that awaits its step
            optimizer.step()
        return module.table

    apart, together = run([[1, 2, 2], [2, 3], [1, 4]]), run([[1, 2, 2, 2, 3, 1, 4]])
    kept = [key for key in apart if key != 50]
    assert len(kept) >= 3 and apart.statistics()["skipped"] == 0
    assert_close(apart.state(kept), together.state(kept))
    assert_close(*(torch.as_tensor(each.pull(kept)).cpu() for each in (apart, together)))


def test_what_the_table_cannot_follow_is_refused():
    model = TwoTowers(gm.SGD(0.5))
    optimizer = modules.TableOptimizer(model)
    for cause, action in {
        "cannot follow": lambda: model.user.proxy.grad.add_(0.1),
        "apart": lambda: clip_grad_norm_(model.item.parameters(), 1e-3),
        "NaN": lambda: (model.item([1]).sum() * torch.nan).backward(),
    }.items():
        optimizer.zero_grad()
        model(batches(1)[0]).sum().backward()
        action()
        with pytest.raises(gm.InputError, match=cause):
            optimizer.step()
    assert_close(model.results()[:2], [START, START])
    with pytest.raises(gm.InputError, match="the model itself"):
        modules.TableOptimizer(model.parameters())
    with pytest.raises(gm.InputError, match="only tables"):
        optimizer.add_param_group({"params": model.dense.parameters()})


def test_a_table_that_steps_by_itself_refuses_a_scaler_and_clipping():
    model, keys = TwoTowers(gm.SGD(0.1)), batches(1)[0]
    with pytest.raises(gm.InputError, match=r"GradScaler.*TableOptimizer"):
        torch.amp.GradScaler("cpu").scale(model(keys).sum()).backward()
    assert_close(model.results()[:2], [START, START])
    optimizer = torch.optim.SGD(model.dense.parameters(), 0.1)
    torch.amp.GradScaler("cpu", enabled=False).scale(model(keys).sum()).backward()
    model.zero_grad(set_to_none=False)
    model(keys).sum().backward()
    clip_grad_norm_(model.parameters(), 1e9)
    with pytest.raises(gm.InputError, match=r"clips.*TableOptimizer"):
        optimizer.step()


def one_row():
    return modules.Embedding(gm.EmbeddingTable(1, gm.SGD(1.0), initial_scale=0))


def test_an_ordinary_zero_grad_discards_a_bad_batch():
    model = one_row()
    dense, tables = torch.optim.SGD(model.parameters(), 1), modules.TableOptimizer(model)
    for factor, steps in [(1, [dense, tables]), (100, []), (torch.inf, [dense]), (1, [tables])]:
        (model([1]).sum() * factor).backward()
        for optimizer in steps:
            optimizer.step()
        dense.zero_grad()
    assert model.table.pull(1) == -2


def test_a_table_waits_for_as_long_as_any_optimizer_has_it():
    model = one_row()
    outsider, first = modules.Embedding(model.table), modules.TableOptimizer(model)
    modules.TableOptimizer(model)
    twin, twins_optimizer = copy.deepcopy((model, first))
    (model([1]) + outsider([1]) + twin([1])).sum().backward()
    assert model.table.pull(1) == twin.table.pull(1) == 0
    first.step(), twins_optimizer.step()
    assert (model.table.pull(1), twin.table.pull(1)) == (-2, -1)
    model.table = one_row().table
    with pytest.raises(gm.InputError, match="replaced"):
        model([1]).sum().backward()
    del first
    gc.collect()
    model([1]).sum().backward()
    assert model.table.pull(1) == -1


def stepping_alone_under_ddp(group):
    model = TwoTowers(gm.SGD(0.5), group=group)
    model.history.eval()
    options = {"process_group": group.process_group, "gradient_as_bucket_view": True}
    wrapped, optimizer = (
        DistributedDataParallel(model, **options),
        torch.optim.SGD(model.parameters()),
    )
    for keys in batches(3):
        wrapped(keys.chunk(group.size)[group.rank]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.results()


def test_tables_step_by_themselves_under_ddp_beside_a_module_in_eval(ranks):
    assert_close(ranks(2, stepping_alone_under_ddp)[1], ranks(1, stepping_alone_under_ddp)[0])


def test_a_model_that_is_dropped_is_freed():
    model = TwoTowers(gm.SGD(0.5))
    train(model)
    table = weakref.ref(model.user.table)
    del model
    gc.collect()
    assert table() is None


def ddp_without_a_group(group):
    model = DistributedDataParallel(TwoTowers(gm.SGD()), process_group=group.process_group)
    with pytest.raises(gm.InputError, match=r"group=gm\.Group\(\)"):
        model(batches(1)[0])
    model.module.user.eval(), model.module.item.eval(), model.module.history.eval()
    with torch.no_grad():
        return len(model(batches(1)[0]))


def test_ddp_around_a_table_without_a_group_is_refused(ranks):
    assert ranks(2, ddp_without_a_group) == [12, 12]


def checkpointed(group, folder, saves):
    """Trains a step and saves, or loads; then trains another."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states

    model, on = TwoTowers(gm.Adam(0.1), group=group, min_count=2), group.process_group
    wrapped, optimizers = DistributedDataParallel(model, process_group=on), model.optimizers()

    def step(keys):
        wrapped(keys.chunk(group.size)[group.rank]).square().mean().backward()
        model.user.table.pull([99] if group.rank == 0 else [])  # admitted at the second
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    if saves:
        step(batches(2)[0])
    state = {"model": states.get_model_state_dict(wrapped)}
    state["optimizers"] = [states.get_optimizer_state_dict(wrapped, each) for each in optimizers]
    (dcp.save if saves else dcp.load)(state, checkpoint_id=folder, process_group=on)
    if not saves:
        blended = states.get_optimizer_state_dict(wrapped, optimizers)
        with pytest.raises(gm.InputError, match="under its own name"):
            states.set_optimizer_state_dict(wrapped, optimizers[::-1], blended)
        states.set_model_state_dict(wrapped, state["model"])
        for optimizer, each in zip(optimizers, state["optimizers"], strict=True):
            states.set_optimizer_state_dict(wrapped, optimizer, each)
    step(batches(2)[1])
    return model.results(), len(model.user.table)


def test_a_distributed_checkpoint_resumes_on_any_number_of_ranks(ranks, tmp_path):
    expected = ranks(2, checkpointed, tmp_path, True)[0]
    assert expected[1] == KEYS + 1
    for size in (1, 2, 3):
        assert_close(ranks(size, checkpointed, tmp_path, False)[-1], expected)


def own_state(group):
    module = modules.Embedding(gm.EmbeddingTable(2, group=group))
    module(range(10))
    torch.save(module.state_dict(), file := io.BytesIO())
    return file.getvalue()


def rows_after_loading(group, files):
    module = modules.Embedding(gm.EmbeddingTable(2, group=group))
    try:
        module.load_state_dict(torch.load(io.BytesIO(files[group.rank]), weights_only=True))
    except RuntimeError as error:
        return str(error)
    return len(module.table)


def test_a_state_dict_gives_all_rows_or_an_error(ranks):
    first, second = ranks(2, own_state)
    assert ranks(2, rows_after_loading, [second, first]) == [10, 10]
    assert ranks(2, rows_after_loading, [own_state(None)] * 2) == [10, 10]
    for found in [
        *ranks(2, rows_after_loading, [first, first]),
        *ranks(1, rows_after_loading, [first]),
    ]:
        assert "1 of the 2 ranks" in found


def as_released(file):
    """Format 1's release stored a rank's rows as plain tensors."""
    tensors = next(iter(torch.load(io.BytesIO(file))["_extra_state"].values()))[2]
    torch.save({f"table.{name}": each for name, each in tensors}, file := io.BytesIO())
    return file.getvalue()


def test_so_does_a_state_dict_of_the_first_release(ranks):
    first, second = map(as_released, ranks(2, own_state))
    assert ranks(2, rows_after_loading, [first, second]) == [10, 10]
    assert all("one rank alone" in each for each in ranks(2, rows_after_loading, [first, first]))
