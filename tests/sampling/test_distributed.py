"""On real processes, batches and features equal those of one process."""

import runpy
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import graphmill as gm
from graphmill.graph import partitioned
from graphmill.io import sources
from graphmill.sampling import cugraph_files

RNG = np.random.default_rng(0)
EDGES, NODES = 6000, 500
SOURCE, TARGET = (RNG.random((2, EDGES)) ** 2 * (NODES - 7)).astype(int)
WEIGHT, TIME, TYPE = (
    RNG.integers(4, size=EDGES),
    RNG.integers(50, size=EDGES),
    RNG.choice(list("abc"), EDGES),
)
SEEDS, SEED_TIME = RNG.integers(NODES, size=333), RNG.integers(50, size=333)
FEATURES = RNG.random((NODES, 3), np.float32)
CASES = [
    (False, {}, {}),
    (True, {}, {"expand": "all", "replace": True, "edge_ids": True}),
    (False, {"weight": WEIGHT}, {"weighted": True, "edge_ids": True}),
    (True, {"time": TIME, "edge_type": TYPE}, {"temporal": "latest", "edge_ids": True}),
    (False, {"time": TIME / 2, "weight": WEIGHT}, {"temporal": "uniform", "weighted": True}),
]


def same(left, right):
    for name, value in vars(right).items():
        np.testing.assert_array_equal(getattr(left, name), value, err_msg=name)


def slice_of(group, count):
    """Uneven slices, of which rank 1's is empty."""
    shares = np.array([3, 0, 1, 2][: group.size])
    ends = np.cumsum([0, *shares]) * count // shares.sum()
    return slice(*ends[group.rank : group.rank + 2])


def spread_graph(group, directed=False, columns=(), **options):
    part = slice_of(group, EDGES)
    own = {name: column[part] for name, column in dict(columns).items() if part.stop > part.start}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(partitioned, "_EDGES_PER_CHUNK", 1200)
        return gm.partition_edges(
            SOURCE[part], TARGET[part], group, directed=directed, num_nodes=NODES, **own, **options
        )


def compare_with_one_process(group, options):
    warnings.filterwarnings("ignore", ".*different weights")
    for directed, columns, settings in CASES:
        whole = gm.Graph.from_edges(SOURCE, TARGET, directed=directed, num_nodes=NODES, **columns)
        graph = spread_graph(group, directed, columns, edge_ids="edge_ids" in settings, **options)
        assert (graph.num_edges, graph.edge_types) == (whole.num_edges, whole.edge_types)
        alone = gm.NeighborSampler(whole, [4, -1, 2], **settings)
        sampler = gm.NeighborSampler(graph, [4, -1, 2], group=group, bulk=3, threads=2, **settings)
        time = SEED_TIME if "temporal" in settings else None
        store = gm.PartitionedFeatures(
            FEATURES[slice_of(group, NODES)], group, cache_size=600, cache_by=graph
        )
        expected = list(alone.batches(SEEDS, 32, time=time, features=FEATURES))
        ours = list(sampler.batches(SEEDS, 32, time=time, features=store))
        assert len(ours) == -(-11 // group.size)
        for step, batch in enumerate(ours):
            if (number := step * group.size + group.rank) < 11:
                same(batch, expected[number])
            else:
                assert (batch.num_seeds, batch.edge_index.shape, batch.features.shape) == (
                    0,
                    (2, 0),
                    (0, 3),
                )
        own = {"seeds": SEEDS[: group.rank], "key": 5, "time": None if time is None else 20}
        same(sampler.sample(**own), alone.sample(**own))


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {}),
        (2, {}),
        (3, {}),
        (4, {}),
        (4, {"grid": (2, 2)}),
        (3, {"grid": (1, 3)}),
        (3, {"replicate": True}),
    ],
)
def test_batches_are_those_of_one_process(ranks, size, options):
    ranks(size, compare_with_one_process, options)


def spare_rows(group, folder):
    def batches(name):
        sampler = gm.NeighborSampler(gm.partition_graph(folder / name, group), [1])
        return list(sampler.batches(features=np.arange(9)))

    (batch,) = batches("indices.csv")
    assert batch.features.tolist() == batch.nodes.tolist()
    with pytest.raises(gm.InputError, match="ids are not 0 to 3"):
        batches("gap.csv")


def test_spare_feature_rows_need_ids_that_are_indices(ranks, tmp_path):
    (tmp_path / "indices.csv").write_text("0,1\n1,2\n2,3\n")
    (tmp_path / "gap.csv").write_text("0,1\n1,2\n2,4\n")
    ranks(2, spare_rows, tmp_path)


def own_edge_ids(group, replicate):
    ids = 2**40 + 3 * np.arange(EDGES)
    graph = spread_graph(group, True, {"edge_id": ids}, keep_repeats=True, replicate=replicate)
    batch = gm.NeighborSampler(graph, [3], edge_ids=True).sample(SEEDS)
    rows = (batch.edge_ids - 2**40) // 3
    assert len(rows) > 300
    np.testing.assert_array_equal(batch.nodes[batch.edge_index], [SOURCE[rows], TARGET[rows]])


@pytest.mark.parametrize("replicate", [False, True])
def test_edges_may_bring_their_own_ids(ranks, replicate):
    ranks(3, own_edge_ids, replicate)


def test_32_bit_edge_ids_do_not_overflow():
    ids = np.array([5, 1_200_000_000], np.int32)
    graph = gm.partition_edges([0, 1], [1, 2], None, directed=True, edge_id=ids)
    assert gm.NeighborSampler(graph, [1], edge_ids=True).sample([1, 2]).edge_ids.tolist() == [*ids]


def read_in_parts(group, path, settings):
    sources.BLOCK_BYTES, before = 1 << 12, sources.BLOCK_BYTES
    try:
        whole = gm.read_graph(path, **settings)
        kind = "target" if whole.node_types else None
        some = whole.ids[-5:]
        for replicate in (False, True):
            graph = gm.partition_graph(path, group, replicate=replicate, edge_ids=True, **settings)
            assert (graph.num_edges, graph.node_types) == (whole.num_edges, whole.node_types)
            np.testing.assert_array_equal(graph.index_of(some, kind), whole.index_of(some, kind))
            same(
                *(
                    gm.NeighborSampler(g, [3, 3], edge_ids=True).sample(range(99))
                    for g in (graph, whole)
                )
            )
    finally:
        sources.BLOCK_BYTES = before


@pytest.mark.parametrize("form", ["integers", "text", "bipartite", "saved"])
def test_each_rank_reads_its_part_of_a_file(ranks, tmp_path, form):
    mark, path = "n" if form == "text" else "", tmp_path / "edges.csv"
    path.write_text(
        "".join(f"{mark}{3 * u},{mark}{3 * v}\n" for u, v in zip(SOURCE, TARGET, strict=True))
    )
    if form == "saved":
        gm.read_graph(path, bipartite=True).save(path := tmp_path / "graph")
    ranks(3, read_in_parts, path, {"bipartite": form == "bipartite"})


def read_node_types(group, folder):
    for replicate in (False, True):
        with pytest.raises(gm.InputError, match=r"different weights.*directed=False"):
            gm.partition_graph(folder / "both ways", group, replicate=replicate)
    named = gm.partition_graph(folder / "named", group, replicate=True)
    assert list(named.node_types) == ["user", "item"]
    with pytest.raises(gm.InputError, match="graphmill convert"):
        gm.partition_graph(folder / "typed", group)
    assert gm.partition_graph(folder / "converted", group).num_nodes == 3


def test_ranks_read_node_types_and_ask_about_directions(ranks, tmp_path):
    (tmp_path / "both ways").write_text("1 2 5\n2 1 7\n")
    (tmp_path / "named").write_text("user,item\n1,1\n2,1\n")
    (tmp_path / "typed").write_text("src_type,src,dst_type,dst\na,1,b,1\nb,1,c,1\n")
    gm.convert_graph(tmp_path / "typed", tmp_path / "converted")
    ranks(2, read_node_types, tmp_path)


def step_with_ddp(group, own_seeds):
    import torch

    graph = gm.generate_graph(5000, 20_000)
    seeds = np.arange(4097)[slice_of(group, 4097) if own_seeds else slice(None)]
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Linear(1, 1), process_group=group.process_group
    )
    seen = []
    for batch in gm.NeighborSampler(graph, [2], group=group).batches(
        seeds, 1024, own_seeds=own_seeds
    ):
        model(batch.to_torch().nodes[:, None].float()).sum().backward()
        seen.append(batch.nodes[: batch.num_seeds].tolist())
    return seen


@pytest.mark.parametrize("own_seeds", [False, True])
def test_4097_seeds_on_4_ranks_take_equal_steps_and_each_seed_once(ranks, own_seeds):
    seen = ranks(4, step_with_ddp, own_seeds)
    assert [len(steps) for steps in seen] == [2] * 4
    assert sorted(seed for steps in seen for step in steps for seed in step) == list(range(4097))


def leave_early(group, replicate):
    sampler = gm.NeighborSampler(spread_graph(group, replicate=replicate), [2], group=group, bulk=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step, _ in enumerate(sampler.batches(SEEDS, 8)):
            if group.rank == 1 and step == 2:
                break
    return step, [str(each.message)[:11] for each in caught], len(list(sampler.batches(SEEDS, 8)))


@pytest.mark.parametrize("replicate", [False, True])
def test_a_rank_that_leaves_the_loop_hangs_nobody(ranks, replicate):
    others = (2, ["Rank 1 left"], 14)
    assert ranks(3, leave_early, replicate) == [others, (2, [], 14), others]


def disagree(group):
    graph = spread_graph(group)
    with pytest.raises(gm.InputError, match="disagree: fanout"):
        gm.NeighborSampler(graph, [2 + group.rank])
    sampler = gm.NeighborSampler(graph, [2])
    with pytest.raises(gm.InputError, match="own_seeds=True"):
        sampler.batches([group.rank])
    with pytest.raises(gm.InputError, match=r"seeds\[0\] is 1000"):
        sampler.sample([1000 * group.rank])
    with pytest.raises(gm.InputError, match="product is the number of ranks"):
        spread_graph(group, grid=(2, 2))
    with pytest.raises(gm.InputError, match="Some ranks give weight"):
        gm.partition_edges([0], [1], group, directed=True, weight=[1] if group.rank else None)


def test_mistakes_are_named_on_every_rank(ranks):
    ranks(2, disagree)


def test_batches_that_would_read_back_wrong_are_refused(tmp_path):
    graph = gm.Graph.from_edges(SOURCE, TARGET, directed=False, num_nodes=NODES)
    first = gm.NeighborSampler(graph, [1]).sample([1])
    for batches, options, message in [
        ([first, gm.NeighborSampler(graph, [1, 1, 1]).sample([1])], {}, "Batch 1 has other hops"),
        ([first, gm.NeighborSampler(graph, [1], edge_ids=True).sample([1])], {}, "or fields"),
        (gm.LinkSampler(gm.NeighborSampler(graph)).batches([0], [1]), {}, "for a LinkBatch"),
        (first, {}, "batches is a Batch"),
        ([first], {"graph": "edges.csv"}, "graph is a str"),
    ]:
        with pytest.raises(gm.InputError, match=message):
            gm.save_batches(batches, tmp_path / "batches", **options)
    assert not list(tmp_path.iterdir())


def write_files(group, folder):
    cugraph_files.BATCHES_PER_FILE, cugraph_files._ROWS_PER_GROUP = 3, 100
    graph = spread_graph(group, True, {"edge_type": TYPE}, edge_ids=True)
    sampler = gm.NeighborSampler(graph, [2, 1], edge_ids=True, disjoint=True, expand="all")
    gm.save_batches(sampler.batches(SEEDS, 32), folder, graph=graph, group=group)
    with pytest.raises(gm.InputError, match="exists already"):
        gm.save_batches([], folder, group=group)


def read_files(group, folder):
    return list(gm.read_batches(folder, group))


def test_parquet_written_by_three_ranks_reads_back_whole_on_two(ranks, tmp_path):
    ranks(3, write_files, tmp_path / "batches")
    first, second = ranks(2, read_files, tmp_path / "batches")
    whole = gm.Graph.from_edges(SOURCE, TARGET, directed=True, num_nodes=NODES, edge_type=TYPE)
    sampler = gm.NeighborSampler(whole, [2, 1], edge_ids=True, disjoint=True, expand="all")
    expected = list(sampler.batches(SEEDS, 32))
    assert (len(first), len(second), second[-1].nodes_per_hop) == (6, 6, [0, 0, 0])
    for pair in zip(
        first + second[:-1], expected[0::3] + expected[1::3] + expected[2::3], strict=True
    ):
        same(*pair)
    assert (tmp_path / "batches" / "batch=00001.00000003-00001.00000003.parquet").exists()


def test_cugraphs_files_are_read_and_damage_is_named(tmp_path):
    columns = {
        "majors": [0, 1, 2],
        "minors": [2, 2, 3],
        "map": [7, 8, 9, 4, 5],
        "renumber_map_offsets": [40, 44, 45],
        "label_hop_offsets": [10, 12, 13, 13, 13],
        "edge_id": [],
    }
    path = tmp_path / "batch=00000.00000006-00000.00000007.parquet"
    parquet.write_table(pa.table({name: (c + [None] * 5)[:5] for name, c in columns.items()}), path)
    full, bare = gm.read_batches(tmp_path)
    assert full.nodes[full.edge_index].tolist() == [[9, 9, 4], [7, 8, 9]]
    assert (full.nodes_per_hop, full.edges_per_hop, full.edge_ids) == ([2, 1, 1], [2, 1], None)
    assert (bare.nodes.tolist(), bare.edges_per_hop) == ([5], [0, 0])
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(gm.InputError, match="is damaged"):
        list(gm.read_batches(tmp_path))


def run_example(group, folder):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "graphsage_ddp.py"))
    data = example["cora"](folder, group) if folder else example["made_up"](group)
    return example["train"](group, *data, group.process_group)


def test_the_ddp_example_learns_cora(ranks, data):
    assert min(ranks(2, run_example, data / "cora")) > 0.8


def test_the_ddp_example_learns_its_own_graph(ranks):
    assert min(ranks(2, run_example, None)) > 0.9
