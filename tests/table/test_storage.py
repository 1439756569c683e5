import copy
import multiprocessing
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import graphmill as gm
from graphmill import store
from graphmill.table import storage

RULES = [gm.SGD(), gm.Adagrad(), gm.Adam(), gm.FTRL(l1=0.1), gm.ClickRule(threshold=0.3)]


def train(table, seed, keys=200):
    random = np.random.default_rng(seed)
    for _ in range(3):
        batch = random.integers(0, keys, 150)
        table.push(batch, table.pull(batch) + random.standard_normal((150, table.dim)))
    return table


def assert_same(left, right):
    np.testing.assert_equal(left.local.to_arrays(), right.local.to_arrays())


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [*((rule, "float32") for rule in RULES), (RULES[0], "float16"), (RULES[4], "float16")],
)
def test_saved_with_3_shards_and_opened_with_5_trains_on_alike(rule, dtype, tmp_path):
    settings = {"dtype": dtype, "seed": 4, "min_count": 2, "max_rows": 130, "evict_by": "frequency"}
    table = train(gm.EmbeddingTable(5, rule, shards=3, **settings), 0)
    table.save(tmp_path)
    opened = gm.load(tmp_path, shards=5, verify=True)
    assert (opened.optimizer, len(opened.statistics()["rows_per_shard"])) == (rule, 5)
    assert_same(opened, table)
    train(table, 1, keys=400).save(tmp_path, delta=True)
    assert table.statistics()["evicted"]
    assert_same(train(opened, 1, keys=400), table)
    assert_same(gm.load(tmp_path), table)


def test_a_delta_holds_only_what_changed(tmp_path):
    table = gm.EmbeddingTable(4)
    table.pull(range(1000))
    table.save(tmp_path)
    table.pull([1, 2000, 3000])
    table.push([2], np.ones((1, 4)))
    table.assign([3], np.ones((1, 4)))
    table.remove([4, 5, 3000])
    table.pull([5])
    table.save(tmp_path, delta=True)
    delta = store.open_store(tmp_path)
    assert delta.array("keys").tolist() == [2, 3, 5, 2000]
    assert delta.array("removed").tolist() == [4, 5]
    assert_same(table, opened := gm.load(tmp_path))
    opened.save(tmp_path, delta=True)
    assert len(store.open_store(tmp_path).array("keys")) == 0


def test_a_long_chain_of_deltas_is_folded(tmp_path, monkeypatch):
    monkeypatch.setattr("graphmill.table.storage._LONGEST_CHAIN", 2)
    table, lengths = gm.EmbeddingTable(4), []
    for turn in range(5):
        train(table, turn).save(tmp_path, delta=turn > 0)
        lengths.append(len(store.open_store(tmp_path).parents))
    assert lengths == [0, 1, 2, 0, 1]
    assert_same(gm.load(tmp_path), table)


def test_a_delta_needs_its_own_base(tmp_path):
    table, other = train(gm.EmbeddingTable(4), 0), train(gm.EmbeddingTable(4), 1)
    with pytest.raises(gm.InputError, match="without delta"):
        table.save(tmp_path, delta=True)
    table.save(tmp_path)
    other.save(tmp_path)
    with pytest.raises(gm.InputError, match="without delta"):
        table.save(tmp_path, delta=True)
    assert_same(gm.load(tmp_path), other)


def test_a_failed_save_forgets_no_change(tmp_path, monkeypatch):
    (table := train(gm.EmbeddingTable(4), 0)).save(tmp_path)
    train(table, 1).remove([1, 2, 3])
    with monkeypatch.context() as patch:
        patch.setattr("graphmill.store.write._commit", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            table.save(tmp_path, delta=True)
    table.save(tmp_path, delta=True)
    assert_same(gm.load(tmp_path), table)


def test_loading_with_other_settings(tmp_path):
    folder, table = tmp_path / "table", train(gm.EmbeddingTable(4), 0)
    table.save(folder)
    mapped = gm.load(folder, mapped_in=tmp_path, optimizer=gm.Adagrad(0.5))
    train(mapped, 1).save(tmp_path / "other")
    assert_same(gm.load(folder, verify=True), table)
    np.testing.assert_equal(*(next(each.items()) for each in (mapped, gm.load(tmp_path / "other"))))
    small = gm.load(folder, max_rows=10, dtype="float16")
    small.save(folder, delta=True)
    assert list(gm.load(folder)) == list(table)[-10:]
    for wrong in ({"dim": 5}, {"optimizer": gm.SGD()}, {"colour": 1}, {"shards": 0}):
        with pytest.raises(gm.InputError, match=next(iter(wrong))):
            gm.load(folder, **wrong)


def test_arrays_in_several_parts_are_read(tmp_path):
    table = train(gm.EmbeddingTable(4, shards=3), 0)
    with store.saving(tmp_path, "table") as writer:
        for shard in range(3):
            ((keys, rows),) = table.items(shard)
            part = gm.EmbeddingTable(4)
            part.assign(keys, rows, table.state(keys))
            part.local.write(writer)
        writer.meta["table"].update(rows=len(table), counters=table.local.partition.counters)
    assert_same(gm.load(tmp_path), table)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("keys", np.array([1, 1], np.uint64)),
        ("keys", np.array([1, 2, 3], np.uint64)),
        ("rows", np.ones((2, 3), np.float32)),
        ("rows", np.full((2, 4), np.nan, np.float32)),
        ("state.sum", np.array([1, -1], np.float32)),
        ("state.sum", None),
    ],
)
def test_a_damaged_save_is_refused(name, values, tmp_path):
    (table := gm.EmbeddingTable(4)).pull([1, 2])
    table.save(tmp_path)
    saved = store.open_store(tmp_path)
    arrays = {each: saved.array(each) for each in ("keys", "rows", "state.sum")} | {name: values}
    with store.saving(tmp_path, "table") as writer:
        writer.meta = saved.meta
        for each, array in arrays.items():
            if array is not None:
                writer.array(each, array)
    with pytest.raises(gm.InputError, match="damaged"):
        gm.load(tmp_path)


def test_a_copy_is_independent_and_info_describes_a_save(cli, tmp_path):
    table = train(gm.EmbeddingTable(4, shards=2), 0)
    twin = copy.deepcopy(table)
    assert_same(twin, table)
    twin.remove(twin.keys())
    table.save(tmp_path / "full")
    twin.save(tmp_path / "empty")
    described = cli("info", tmp_path / "full", "--json").json
    assert (described["kind"], described["rows"]) == ("table", len(table))
    assert len(gm.load(tmp_path / "empty")) == 0 < len(table)


def live_in_little_memory(folder):
    import resource

    def life(count):
        table = gm.EmbeddingTable(256, gm.Adam(), mapped_in=folder, threads=1)
        for keys in np.arange(count).reshape(-1, 500):
            table.push(keys, table.pull(keys) + 1)
        table.save(folder / "table")
        keys = np.arange(0, count, 97)
        table.push(keys, table.pull(keys))
        table.save(folder / "table", delta=True)
        loaded = gm.load(folder / "table", mapped_in=folder, threads=1)
        assert len(loaded) == count and (loaded.pull(keys) == table.pull(keys)).all()

    storage._BLOCK_BYTES = 1 << 20
    life(500)  # loads the kernels
    used = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + (24 << 20),) * 2)
    life(30_000)  # 88 MB of rows and state
    with pytest.raises(MemoryError):
        gm.load(folder / "table", threads=1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on private memory")
def test_a_mapped_table_needs_less_memory_than_its_size(tmp_path):
    context = multiprocessing.get_context("spawn")
    (process := context.Process(target=live_in_little_memory, args=(tmp_path,))).start()
    process.join()
    assert process.exitcode == 0
