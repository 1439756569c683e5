"""Small graphs with a planted answer, and ranking in plain NumPy."""

import numpy as np

import graphmill as gm

GROUPS, SIZE = 8, 20
NODES = GROUPS * SIZE


def facts(groups=range(GROUPS)):
    """Within a group, "near" joins nodes of one parity, and "after" an even node to an odd one.
    Gives the rows (source, type, target), and which of them are held out."""
    a, b = np.divmod(np.arange(SIZE * SIZE), SIZE)
    is_near, is_after = (a % 2 == b % 2) & (a != b), (a % 2 == 0) & (b % 2 == 1)
    kept, rows = np.flatnonzero(is_near | is_after), []
    for group in groups:
        first = group * SIZE
        rows += [(first + a[i], "near" if is_near[i] else "after", first + b[i]) for i in kept]
    is_held = np.random.default_rng(0).random(len(kept)) < 0.2
    return [(int(s), kind, int(t)) for s, kind, t in rows], np.tile(is_held, len(groups))


def as_table(rows):
    return dict(zip(("source", "type", "target"), map(list, zip(*rows, strict=True)), strict=True))


def knowledge(groups=range(GROUPS)):
    """A graph to train on, and a table of held-out edges."""
    rows, is_held = facts(groups)
    parts = ([row for row, held in zip(rows, is_held, strict=True) if held == x] for x in (0, 1))
    train, test = map(as_table, parts)
    return gm.read_graph(train), test


def communities(directed=False, nodes=400, edges=4000, seed=0):
    """Nine edges in ten stay within a run of 40 nodes, and degrees differ."""
    random = np.random.default_rng(seed)
    source = (nodes * random.random(edges) ** 1.3).astype(int)
    near = source // 40 * 40 + (40 * random.random(edges) ** 2).astype(int)
    target = np.where(random.random(edges) < 0.9, near, random.integers(nodes, size=edges))
    return gm.Graph.from_edges(source, target, directed=directed, num_nodes=nodes)


def edge_list(graph):
    """Each edge once, as (source, type or None, target), by id."""
    rows, ids = graph.outgoing(), graph.ids.tolist()
    types = [None] * len(rows.indices) if rows.edge_type is None else rows.edge_type
    return [
        (ids[s], None if kind is None else graph.edge_types[kind], ids[t])
        for s, kind, t in zip(rows.rows(), types, rows.indices, strict=True)
        if graph.directed or s <= t
    ]


def ranks_by(score, test, known, candidates, directed=True, with_anchor=True):
    """Filtered ranks, where `score(sources, type, targets)` gives a score for each pair."""
    known = {*known, *test}
    known |= set() if directed else {edge[::-1] for edge in known}
    found = []
    for source, kind, target in test:
        for answer, anchor, order in ((target, source, 1), (source, target, -1)):
            others = [c for c in candidates(answer) if (anchor, kind, c)[::order] not in known]
            others = [c for c in others if with_anchor or c != anchor]
            ends = [[anchor] * (1 + len(others)), [answer, *others]][::order]
            own, *rest = score(ends[0], kind, ends[1])
            found.append(1 + np.sum(np.array(rest) > own) + np.sum(np.array(rest) == own) / 2)
    return np.array(found)
