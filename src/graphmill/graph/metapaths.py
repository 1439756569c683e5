"""Walks that follow a repeating pattern of node and edge types (Dong, Chawla and Swami, 2017).

They are plain walks on a layered graph. Layer i has a state for each node that may stand at place
i of the pattern, and arcs only to the next layer, so a step costs the same at any degree.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphmill.base.arrays import Array, index_type
from graphmill.base.errors import InputError, option, quote
from graphmill.graph.build import build_rows
from graphmill.graph.csr import CSR, EdgeList, row_spans
from graphmill.graph.graph import Graph

# Names of node types and of edge types, and PyG's triples.
Metapath = tuple[str | tuple[str, ...], ...]
REVERSED = "rev_"


def as_metapath(given: Any) -> Metapath:
    """From a list, or from text with commas between the names."""
    items = [name.strip() for name in given.split(",")] if isinstance(given, str) else given

    def is_name(item: Any) -> bool:
        return isinstance(item, str | int | np.integer) and item != ""

    def is_triple(item: Any) -> bool:
        return isinstance(item, list | tuple) and len(item) == 3 and all(map(is_name, item))

    is_list = isinstance(items, list | tuple) and len(items) > 0
    if not is_list or not all(is_name(item) or is_triple(item) for item in items):
        raise InputError(
            f"{option('metapath')} is {quote(given)}, but must list node types or edge types, "
            "such as user,item,user."
        )
    return tuple(str(item) if is_name(item) else tuple(map(str, item)) for item in items)


@dataclass(frozen=True)
class _MetapathStep:
    """None stands for any type."""

    source: str | None
    edge: str | None
    target: str | None = None

    def __str__(self) -> str:
        ends = {"from": self.source, "to": self.target}
        kind = "" if self.edge is None else f" of type {quote(self.edge)}"
        return f"edge{kind}" + "".join(f" {at} {quote(end)}" for at, end in ends.items() if end)


@dataclass(frozen=True)
class LayeredGraph:
    rows: CSR
    # The node of each state, and then -1, so that a dead end stays one.
    nodes: Array
    # The nodes of the first layer, whose states count from 0.
    first: range


def layers_of(
    graph: Graph, weight: Array | None, metapath: Metapath, direction: str | None, threads: Any
) -> LayeredGraph:
    """`weight` has one for each of the graph's arcs. Refuses a metapath that no walk can follow."""
    steps = _steps(graph, metapath)
    members = [graph.node_types.get(step.source or "", range(graph.num_nodes)) for step in steps]
    offsets = np.cumsum([0, *map(len, members)]).tolist()
    states, dtype = offsets[-1], index_type(offsets[-1])
    parts = []
    for place, step in enumerate(steps):
        after = (place + 1) % len(steps)
        arcs = _arcs_of(graph, weight, step, (members[place], members[after]), direction)
        source = np.add(arcs.source, offsets[place] - members[place].start, dtype=np.int64)
        target = np.add(arcs.target, offsets[after] - members[after].start, dtype=np.int64)
        parts.append((source.astype(dtype), target.astype(dtype), arcs.weight))
    _check_leads_on(steps, parts, states)
    rows = build_rows(_joined(parts), states, threads=threads).rows
    nodes = [np.arange(each.start, each.stop) for each in (*members, range(-1, 0))]
    return LayeredGraph(rows, np.concatenate(nodes).astype(index_type(graph.num_nodes)), members[0])


def _check_leads_on(steps: list[_MetapathStep], arcs: list[Any], states: int) -> None:
    """Some walk must get once round the metapath, and take the first step again."""
    reached = np.ones(states, bool)
    for place in (*range(len(steps)), 0):
        sources, targets, _ = arcs[place]
        if not len(ends := targets[reached[sources]]):
            raise InputError(
                f"No walk can take step {place + 1} of {option('metapath')}, an {steps[place]}. A "
                f"metapath repeats, so it must lead back to where it starts; {REVERSED} before an "
                "edge type goes against its direction."
            )
        reached[:] = False
        reached[ends] = True


def edge_type_names(graph: Graph) -> list[str]:
    return [str(kind[1] if isinstance(kind, tuple) else kind) for kind in graph.edge_types]


def _steps(graph: Graph, metapath: Metapath) -> list[_MetapathStep]:
    """Two node types in a row have any edge between them. The last step leads to the first."""
    edges = edge_type_names(graph)
    steps: list[_MetapathStep] = []
    at: str | None = None
    for item in metapath:
        is_node = item in graph.node_types
        names = item if isinstance(item, tuple) else (item, None) if is_node else (None, item)
        for place, name in enumerate(names):
            if name is None:
                continue
            if place == 1:
                if name not in edges and name.removeprefix(REVERSED) not in edges:
                    raise _unknown(graph, name)
                steps.append(_MetapathStep(at, name))
            elif name not in graph.node_types:
                raise _unknown(graph, name)
            elif at is not None and (is_node or at != name):  # triples meet at one node
                steps.append(_MetapathStep(at, None))
            at = None if place == 1 else name
    if at is not None and steps and steps[0].source in (None, at):
        steps[0] = replace(steps[0], source=at)
    elif at is not None:
        steps.append(_MetapathStep(at, None))
    following = [*steps[1:], steps[0]]
    return [replace(step, target=then.source) for step, then in zip(steps, following, strict=True)]


def _unknown(graph: Graph, name: str) -> InputError:
    def listed(names: list[str]) -> str:
        return ", ".join(map(quote, names[:12])) + ", ..." * (len(names) > 12) or "none"

    nodes, edges = list(graph.node_types), list(dict.fromkeys(edge_type_names(graph)))
    remedy = (
        f"Its node types are {listed(nodes)}, and its edge types {listed(edges)}."
        if nodes or edges
        else f"It has no types: read it with a type column, or with {option('bipartite', True)}."
    )
    return InputError(f"{option('metapath')} names {quote(name)}, which the graph lacks. {remedy}")


def _arcs_of(
    graph: Graph,
    weight: Array | None,
    step: _MetapathStep,
    ends: tuple[range, range],
    direction: Any,
) -> EdgeList:
    """The arcs that may serve a step, in the direction that they are walked."""
    rows, names, wanted, is_reversed = graph.outgoing(), edge_type_names(graph), None, False
    if step.edge is not None:
        is_reversed = step.edge not in names
        wanted = np.array(names) == step.edge.removeprefix(REVERSED * is_reversed)

    def found(backwards: bool) -> EdgeList:
        sources, targets = ends[::-1] if backwards else ends
        indptr, parts = rows.indptr[sources.start : sources.stop + 1], []
        for first, stop in row_spans(indptr - indptr[0]) or [(0, 0)]:
            arcs, degrees = slice(indptr[first], indptr[stop]), np.diff(indptr[first : stop + 1])
            target, amounts = rows.indices[arcs], None if weight is None else weight[arcs]
            source = np.arange(first, stop, dtype=target.dtype).repeat(degrees) + sources.start
            fits = (target >= targets.start) & (target < targets.stop)
            if wanted is not None and rows.edge_type is not None:
                fits &= wanted[rows.edge_type[arcs]]
            if amounts is not None:
                fits &= amounts > 0
            parts.append((source[fits], target[fits], None if amounts is None else amounts[fits]))
        return _joined(parts).reversed() if backwards else _joined(parts)

    along = found(is_reversed)
    # Node types can show that a named edge is meant backwards, as in paper,writes,author.
    is_one_way = direction == "out" or (not direction and wanted is not None and len(along.source))
    if not graph.directed or is_one_way:
        return along
    against = found(not is_reversed)
    both = along, against.take(against.source != against.target)
    return _joined([(each.source, each.target, each.weight) for each in both])


def _joined(parts: list[Any]) -> EdgeList:
    sources, targets, weights = zip(*parts, strict=True)
    weight = None if weights[0] is None else np.concatenate(weights)
    return EdgeList(np.concatenate(sources), np.concatenate(targets), weight)
