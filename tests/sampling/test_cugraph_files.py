"""cuGraph's compressed files, made here by the rules of its source from batches that are known."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import graphmill as gm

RNG = np.random.default_rng(0)
# Sparse, so that many seeds and neighbours have no edge to draw.
GRAPH = gm.Graph.from_edges(
    *RNG.integers(300, size=(2, 450)), directed=True, num_nodes=310, weight=RNG.random(450)
)
NAME = "batch=00001.00000004-00001.00000005.parquet"


def write(path, columns):
    rows = max(map(len, columns.values()))
    padded = {name: [*values, *[None] * (rows - len(values))] for name, values in columns.items()}
    parquet.write_table(pa.table(padded), path)


def rows_of_hops(batch, per_hop):
    """Each hop's majors, and the node numbers that get a row in it."""
    hops = np.split(batch.edge_index[1], np.cumsum(batch.edges_per_hop)[:-1])
    if per_hop:
        return hops, [range(known) for known in np.cumsum(batch.nodes_per_hop)[:-1]]
    ends = []
    for hop in range(len(hops)):
        later = np.concatenate([*hops[hop + 1 :], []])
        end = later.min() if len(later) else batch.edge_index[1].max(initial=-1) + 1
        ends.append(int(max(end, batch.num_seeds)))
    return hops, list(map(range, [0, *ends], ends))


def compressed(batches, per_hop):
    """Offsets begin above 0, as in every file of a call but its first."""
    columns = {"major_offsets": [700], "label_hop_offsets": [90]}
    columns |= {"renumber_map_offsets": [50], "input_offsets": [30]}
    columns |= {"minors": [], "map": [], "edge_id": [], "weight": [], "edge_type": []}

    def advance(name, count):
        columns[name].append(columns[name][-1] + count)

    for batch in batches:
        for majors, rows in zip(*rows_of_hops(batch, per_hop), strict=True):
            advance("label_hop_offsets", len(rows))
            for row in rows:
                advance("major_offsets", int((majors == row).sum()))
        advance("renumber_map_offsets", len(batch.nodes))
        advance("input_offsets", batch.num_seeds)
        values = (batch.edge_index[0], batch.nodes, batch.edge_ids, batch.edge_weights)
        for name, each in zip(("minors", "map", "edge_id", "weight"), values, strict=True):
            columns[name] += each.tolist()
    return columns


def listed(batch):
    blocks = [(b.edge_index.tolist(), b.num_sources, b.num_targets) for b in batch.blocks()]
    arrays = (batch.nodes, batch.edge_ids, batch.edge_weights)
    return blocks, batch.nodes_per_hop, batch.edges_per_hop, [each.tolist() for each in arrays]


@pytest.mark.parametrize("hops", [1, 2, 3])
@pytest.mark.parametrize(("expand", "per_hop"), [("new", False), ("new", True), ("all", True)])
def test_compressed_rows_give_the_batches_that_were_written(tmp_path, hops, expand, per_hop):
    sampler = gm.NeighborSampler(GRAPH, [2] * hops, expand=expand, edge_ids=True)
    batches = [*sampler.batches(batch_size=3), sampler.sample([305, 306])]
    write(
        tmp_path / f"batch=00000.00000000-00000.{len(batches) - 1:08}.parquet",
        compressed(batches, per_hop),
    )
    assert list(map(listed, gm.read_batches(tmp_path))) == list(map(listed, batches))


def by_hand():
    """Seeds 7 and 8 draw 9 and 4, of which 4 draws 5. Then a seed without neighbours."""
    return {
        "major_offsets": [20, 22, 23, 23, 24, 24],
        "minors": [2, 3, 3, 4],
        "map": [7, 8, 9, 4, 5, 6],
        "label_hop_offsets": [10, 13, 14, 15, 15],
        "renumber_map_offsets": [40, 45, 46],
    }


def test_bulk_samplers_files_are_read_in_the_order_of_their_numbers(tmp_path):
    write(tmp_path / "batch=8-9.parquet", by_hand())
    write(tmp_path / "batch=10-11.parquet", by_hand() | {"map": [0, 1, 2, 3, 4, 5]})
    full, bare, later, _ = gm.read_batches(tmp_path)
    assert full.nodes[full.edge_index].tolist() == [[9, 4, 4, 5], [7, 7, 8, 4]]
    assert (full.nodes_per_hop, full.edges_per_hop, full.edge_ids) == ([2, 2, 1], [3, 1], None)
    assert (bare.nodes.tolist(), bare.nodes_per_hop, later.nodes[0]) == ([6], [1, 0, 0], 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"major_offsets": [20, 23, 22, 23, 24, 24]}, "major_offsets of batch 0 fall"),
        ({"major_offsets": [20, 22, 23, 23, 2**60, 2**60]}, "outside the column minors"),
        ({"major_offsets": [20, 22]}, "outside the column major_offsets"),
        ({"major_offsets": []}, "outside the column majors"),
        ({"label_hop_offsets": [10, 14, 13, 15, 15]}, "offsets fall"),
        ({"label_hop_offsets": [10, 13, 14, 15]}, "do not match"),
        ({"minors": [2, 3, 3, 5]}, "nodes that it lacks"),
        ({"minors": ["a", "b", "c", "d"]}, "is damaged"),
        ({"edge_id": [1, 2]}, "outside the column edge_id"),
        ({"hop_id": [0, 0, 0, 1]}, 'compression="CSR"'),
    ],
)
def test_a_file_that_does_not_add_up_is_refused(tmp_path, change, message):
    write(tmp_path / NAME, by_hand() | change)
    with pytest.raises(gm.InputError, match=message):
        list(gm.read_batches(tmp_path))


def test_weights_survive_our_own_files(tmp_path):
    batches = list(gm.NeighborSampler(GRAPH, [2, 2], edge_ids=True).batches(batch_size=99))
    gm.save_batches(batches, tmp_path / "out")
    assert list(map(listed, gm.read_batches(tmp_path / "out"))) == list(map(listed, batches))
