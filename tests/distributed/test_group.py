import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import graphmill as gm
from graphmill import store
from graphmill.distributed.id_map import number_ids, row_numbers
from graphmill.distributed.route import Route
from graphmill.distributed.save import distributed_save
from graphmill.ids.id_map import IdMap
from graphmill.io import sources
from graphmill.training.job import ChunkResult, Job
from graphmill.training.loop import run_job
from graphmill.training.settings import TrainingSettings


def test_a_group_of_one_needs_no_torch():
    script = "import sys, graphmill; print(graphmill.Group(), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "<Group: rank 0 of 1> False\n"


def exchange(group):
    import torch

    rank, size = group.rank, group.size
    assert group.all_reduce([rank, 1]).tolist() == [sum(range(size)), size]
    assert group.all_reduce(rank + 0.5, "max") == size - 0.5
    rows, counts = group.all_gather(np.full((rank, 2), 2**64 - 1 - rank, np.uint64))
    assert rows[:, 1].tolist() == [2**64 - 1 - r for r in range(size) for _ in range(r)]
    assert counts.tolist() == list(range(size))
    assert group.all_gather_json({"é": rank}) == [{"é": r} for r in range(size)]
    out = torch.zeros(3, dtype=torch.bfloat16)
    group.start_send_recv(torch.full_like(out, rank), (rank + 1) % size, out, (rank - 1) % size)()
    assert out.tolist() == [(rank - 1) % size] * 3
    items = np.random.default_rng(rank).integers(1000, size=50 * rank)
    route = Route(group, items % size)
    asked = route.send(items)
    assert (asked % size == rank).all()
    assert route.answer(np.stack([asked, -asked], 1)).tolist() == [[i, -i] for i in items]


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_collectives(ranks, size):
    ranks(size, exchange)


def fail_on_the_last_rank(group):
    with pytest.raises(gm.InputError, match="line 7 is bad"), group.raise_on_all():
        if group.rank == 2:
            raise gm.InputError("line 7 is bad")
    expected = (
        (KeyError, "x") if group.rank == 1 else (gm.GroupError, "Rank 1 failed with KeyError")
    )
    with pytest.raises(expected[0], match=expected[1]), group.raise_on_all():
        {"x": 1}["x"] if group.rank != 1 else {}["x"]
    with pytest.raises(gm.InputError, match='dim is "8" on rank 0, but "9" on rank 2'):
        group.check_same({"seed": 0, "dim": 8 + group.rank // 2})
    return int(group.all_reduce(1))


def test_one_ranks_error_is_raised_on_all_and_they_stay_in_step(ranks):
    assert ranks(3, fail_on_the_last_rank) == [3, 3, 3]


def numbered(group, columns, folder):
    ((ids, (indices,)),) = number_ids(group, [columns[group.rank]])
    with distributed_save(group, folder, "ids") as writer:
        ids.write(writer, "ids")
    return indices, ids.gathered().array, len(ids.own), ids.find(["5", "005", 12][group.rank :])


@pytest.mark.parametrize(
    "columns",
    [
        [np.arange(3000) * 7 % 5003, [], np.arange(900, 4000)],
        [[12, 5, 100], [5, 30], ["005", "é", ""]],
        [[-1, 5], [2**64 - 1], [12]],
        [[12, 5], [2**64 - 1], []],
        [[f"n{i * 7 % 3001}" for i in range(r, 3000, 2)] for r in range(3)],
        [[], [], []],
    ],
)
def test_ids_are_numbered_as_by_one_process(ranks, tmp_path, columns):
    expected, indices = IdMap.of(*columns)
    for rank, (got, ids, held, found) in enumerate(ranks(3, numbered, columns, tmp_path)):
        assert (got.tolist(), ids.tolist()) == (indices[rank].tolist(), expected.array.tolist())
        assert found.tolist() == expected.find(["5", "005", 12][rank:]).tolist()
        assert held <= 0.5 * len(expected) + 4
    assert IdMap.read(store.open_store(tmp_path), "ids").array.tolist() == expected.array.tolist()


def first_rows(group):
    return row_numbers(group, [[(0, 5), (7, 2)], [], [(3, 10)]][group.rank]).tolist()


def test_rows_are_numbered_in_file_order(ranks):
    assert ranks(3, first_rows) == [[0, 15], [], [5]]


def read_after_counts(group, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "BLOCK_BYTES", 1 << 12)
        with pytest.raises(gm.InputError, match="numbers of nodes and edges"):
            gm.partition_graph(folder / "counted", group)
        return gm.partition_graph(folder / "matrix", group, replicate=True).neighbors(0).tolist()


def test_ranks_understand_declared_sizes_as_one_process_does(ranks, tmp_path):
    (tmp_path / "counted").write_text("4 6000\n" + "1 2\n3 4\n" * 3000)
    (tmp_path / "matrix").write_text(
        "%%MatrixMarket matrix coordinate pattern general\n3 5 2\n1 4\n3 1\n"
    )
    assert ranks(3, read_after_counts, tmp_path) == [[6]] * 3


def save_twice(group, folder):
    for value in (1, 2):
        try:
            with distributed_save(group, folder, "thing") as writer:
                if value == 2 and group.rank == 1:
                    writer.folder = folder / "gone"
                writer.array("rows", np.full(group.rank, 10 * value + group.rank))
                writer.arrow("names", pa.array([str(group.rank)]))
        except (OSError, gm.GroupError):
            return value
    return None


def test_a_joint_save_is_whole_or_not_there(ranks, tmp_path):
    assert ranks(3, save_twice, tmp_path) == [2, 2, 2]
    stored = store.open_store(tmp_path, verify=True)
    assert stored.array("rows").tolist() == [11, 12, 12]
    assert stored.arrow("names").to_pylist() == ["0", "1", "2"]
    assert len(list(tmp_path.glob("*.gm-*"))) == 6


class Shares(Job):
    """Twelve counters, dealt to the ranks. Each chunk adds one to all."""

    chunks_per_epoch, fingerprint = 500, "data"

    def __init__(self, group, interrupt):
        self.part = slice(12 * group.rank // group.size, 12 * (group.rank + 1) // group.size)
        self.counters, self.interrupt = np.arange(12.0)[self.part], interrupt

    def train(self, epoch, chunks):
        if self.interrupt and 0 in chunks:
            signal.raise_signal(signal.SIGINT)
        self.counters += len(chunks)
        return [ChunkResult(len(self.counters), 1.0, 1)] * len(chunks)

    def arrays(self):
        return {"counters": self.counters}

    def read_arrays(self, stored, arrays, prefix):
        arrays["counters"][:] = stored.array(prefix + "counters")[self.part]


def count(group, folder, interrupt):
    job = Shares(group, interrupt and group.rank == 1)
    try:
        return run_job(TrainingSettings(epochs=2, group=group), job, folder, True), job.counters
    except KeyboardInterrupt:
        return "stopped"


def test_a_signal_to_one_rank_stops_all_and_another_number_of_ranks_resumes(ranks, tmp_path):
    assert ranks(3, count, tmp_path, True) == ["stopped"] * 3
    (history, first), (same, second) = ranks(2, count, tmp_path, False)
    assert history == same and [entry["samples"] for entry in history] == [6000, 6000]
    assert [*first, *second] == list(range(1000, 1012))
