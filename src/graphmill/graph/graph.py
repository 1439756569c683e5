"""`Graph`: nodes 0..n-1, their ids, and their arcs in CSR form."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from graphmill import store
from graphmill.base import shared_memory
from graphmill.base.arrays import (
    Array,
    as_indices,
    fingerprint,
    index_type,
)
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import counted
from graphmill.base.threads import checked_threads
from graphmill.graph import columns, storage, to_pyg
from graphmill.graph.build import build_rows, report_disagreements, transpose, with_shared_edge_ids
from graphmill.graph.csr import (
    CSR,
    EdgeList,
    sorted_skips,
    survey,
    with_skipped_rows,
)
from graphmill.graph.given_csr import contents_of_csr
from graphmill.graph.join import EdgePart, JoinedEdges, JoinOptions
from graphmill.graph.node_attributes import NodeChoice, tables_of
from graphmill.graph.node_columns import NodeColumns
from graphmill.graph.node_rows import ids_of
from graphmill.graph.nodes import NodeTable
from graphmill.ids.id_map import IdMap, SharedIdMap

shared_memory.register(CSR)


class Graph(shared_memory.Shareable):
    """A graph that does not change. Make one with `read_graph`, `from_edges` or `from_csr`.

    Its nodes are the indices 0..n-1. `ids` and `index_of` map them to and from the user's ids.

    >>> graph = gm.read_graph([("ann", "bob"), ("bob", "cy")])
    >>> graph.ids[graph.neighbors(graph.index_of("bob"))].tolist()
    ['ann', 'cy']
    """

    def __init__(
        self, contents: storage.GraphData, threads: int | None = None, by_target: bool = False
    ) -> None:
        """With `by_target`, the rows in `contents` are those of the reversed graph."""
        if not isinstance(contents, storage.GraphData):
            raise TypeError("Make a Graph with read_graph, Graph.from_edges or Graph.from_csr.")
        self.id_map, self._directed = contents.id_map, contents.directed
        # The side that it was not made by is None until it is asked for.
        sides: tuple[Any, Any] = contents.outgoing, contents.incoming
        self._outgoing, self._incoming = sides[::-1] if by_target else sides
        self.by_target = by_target
        self._num_edges, self._edge_types = contents.num_edges, contents.edge_types
        self.node_columns = contents.node_columns
        self._threads, self._lock = threads, shared_memory.Lock()
        # Edge ids are built on demand: from the input and its merge flag, or as positions.
        self._edge_id_source: tuple[EdgeList, bool] | Literal["positions"] | None = (
            "positions" if contents.edge_ids_are_positions else None
        )
        self._skipped_rows: Sequence[Array] = ()

    @classmethod
    def from_edges(
        cls,
        source: Any,
        target: Any,
        *,
        directed: bool,
        num_nodes: int | Mapping[str, int] | None = None,
        nodes: Any = None,
        unlisted: Literal["keep", "drop"] | None = None,
        weight: Any = None,
        time: Any = None,
        edge_type: Any = None,
        keep_repeats: bool = False,
        edge_ids: bool | None = None,
        by: Literal["source", "target"] = "source",
        threads: int | None = None,
    ) -> Self:
        """A graph from two arrays of node indices, or of ids.

        They are ids if they are text, or if `nodes` is given: a list of every id, or a node table
        as in `read_graph`, which also explains `unlisted`.

        Repeated pairs become one edge, unless there are times or types, or `keep_repeats`.
        `num_nodes` may give a count per node type; the types then take consecutive indices.
        By default the graph keeps the input arrays until edge ids are first asked for;
        `edge_ids=True` builds them now, and `edge_ids=False` does without.

        A directed graph builds its rows `by` source, and those by target when first asked. Samplers
        read only the latter, so `by="target"` halves their memory. It is the same graph either way.

        >>> gm.Graph.from_edges([0, 1, 1], [1, 2, 2], directed=True)
        <Graph: 3 nodes, 2 edges, directed>
        >>> gm.Graph.from_edges([70], [9], directed=True, nodes=[70, 9, 800]).ids.tolist()
        [9, 70, 800]
        """
        by_target = _is_by_target(by, directed)
        joining = JoinOptions(nodes=columns.as_node_table(nodes), unlisted=unlisted)
        given = {"source": source, "target": target, "time": time, "edge_type": edge_type}
        are_ids = nodes is not None or columns.holds_text(source) or columns.holds_text(target)
        if are_ids and num_nodes is not None:
            raise InputError("num_nodes counts indices, but these are ids. List them in nodes.")
        if are_ids:
            id_map, source, target = columns.numbered(source, target)
            del given["source"], given["target"]
        else:
            id_map, source, target = columns.counted_ends(source, target, num_nodes)
        types = (None, ()) if edge_type is None else columns.as_edge_types(edge_type, len(source))
        edges = EdgeList(
            source,
            target,
            None if weight is None else columns.as_weights(weight, len(source)),
            None if time is None else columns.as_times(time, len(source)),
            types[0],
        )
        tables, skipped = {}, list[Array]()
        if nodes is not None:
            part = EdgePart.in_memory("The list of edges", id_map, types[1], edges)
            joined = JoinedEdges([part], joining, threads)
            edges, id_map, tables = joined.whole(), joined.id_map, joined.node_columns
            skipped = joined.skipped
        options = (directed, keep_repeats, edge_ids, threads, False, tables, skipped, by_target)
        graph = cls.from_edge_list(edges, id_map, types[1], *options)
        if isinstance(graph._edge_id_source, tuple) and nodes is None:
            tensors = {
                name: each.detach() for name, each in given.items() if shared_memory.may_move(each)
            }
            graph._edge_id_source = dataclasses.replace(edges, **tensors), graph._edge_id_source[1]
        return graph

    @classmethod
    def from_edge_list(
        cls,
        edges: EdgeList,
        id_map: IdMap,
        edge_types: tuple[Any, ...],
        directed: bool,
        keep_repeats: bool,
        edge_ids: bool | None,
        threads: int | None,
        direction_is_default: bool = False,
        node_columns: dict[Any, NodeColumns] | None = None,
        skipped: Sequence[Array] = (),
        by_target: bool = False,
    ) -> Self:
        directed, threads = columns.checked_direction(directed), checked_threads(threads)
        nodes, merge = len(id_map), not keep_repeats
        given = edges.reversed() if by_target else edges
        built = build_rows(
            given, nodes, mirror=not directed, merge=merge, edge_ids=bool(edge_ids), threads=threads
        )
        report_disagreements(built.disagreements, direction_is_default)
        arcs = len(built.rows.indices)
        count = arcs if directed else (arcs + survey(built.rows, threads)[0]) // 2
        rows, tables = built.rows, node_columns or {}
        if edge_ids:
            rows = with_skipped_rows(rows, sorted_skips(skipped), len(edges.source))
        contents = storage.GraphData(id_map, directed, count, rows, None, edge_types, False, tables)
        graph = cls(contents, threads, by_target)
        if edge_ids is None:
            graph._edge_id_source, graph._skipped_rows = (edges, merge), skipped
        return graph

    @classmethod
    def from_csr(
        cls,
        indptr: Any,
        indices: Any,
        *,
        directed: bool,
        weight: Any = None,
        time: Any = None,
        by: Literal["source", "target"] = "source",
        threads: int | None = None,
    ) -> Self:
        """A graph over the caller's CSR. Do not change its arrays later.

        A row lists a node's outgoing neighbours, or with `by="target"` its incoming ones (CSC),
        which are all that samplers read. An undirected graph lists each edge from both ends, with
        one weight and time. An edge's id is its first position in `indices`.

        Nothing is copied but a 32-bit `indptr`, weights that are not float32, times that are not
        64-bit numbers, rows that are not sorted by time and then neighbour, and tensors outside
        shared memory, which torch may yet move.

        >>> gm.Graph.from_csr([0, 2, 3, 3], [1, 2, 2], directed=True).neighbors(0).tolist()
        [1, 2]
        >>> graph = gm.Graph.from_csr([0, 2, 3, 3], [1, 2, 2], directed=True, by="target")
        >>> graph.neighbors(2).tolist()
        [0, 1]
        """
        by_target = _is_by_target(by, directed)
        directed, threads = columns.checked_direction(directed), checked_threads(threads)
        contents = contents_of_csr(indptr, indices, weight, time, directed, threads)
        return cls(contents, threads, by_target)

    @property
    def num_nodes(self) -> int:
        """The number of nodes, of all types."""
        return len(self.id_map)

    @property
    def num_edges(self) -> int:
        """The number of edges. An undirected edge counts once."""
        return self._num_edges

    @property
    def directed(self) -> bool:
        """Whether edges have a direction."""
        return self._directed

    @property
    def weighted(self) -> bool:
        """Whether edges have weights."""
        return self.own_rows.weight is not None

    @property
    def ids(self) -> Array:
        """Each node's id as the input wrote it, by index."""
        return self.id_map.array

    @property
    def ids_are_indices(self) -> bool:
        return columns.counts_from(self.id_map)

    @property
    def has_edge_ids(self) -> bool:
        return self.own_rows.edge_id is not None or self._edge_id_source is not None

    @property
    def node_types(self) -> dict[str, range]:
        """The indices of each node type; empty if the nodes are all of one kind."""
        return {name: range(*self.id_map.bounds(name)) for name in self.id_map.spaces}

    @property
    def edge_types(self) -> tuple[Any, ...]:
        """The edge types, by number; empty if edges have none."""
        return self._edge_types

    def index_of(self, ids: Any, node_type: str | None = None) -> Any:
        """The index of one id, or an array of indices for many."""
        return self.id_map.index_of(ids, node_type, "node")

    def nodes(self, node_type: str | None = None) -> NodeTable:
        """The ids and columns of the nodes, or of one type of them."""
        self.id_map.bounds(node_type)  # which refuses a type that there is not
        tables, ids = tables_of(self), ids_of(self, node_type)
        assert ids is not None
        return NodeTable(ids, tables[next(iter(tables)) if node_type is None else node_type])

    def to_pyg(
        self,
        x: Any = None,
        y: Any = None,
        *,
        split: Any = None,
        attributes: Any = None,
        standardize: bool = False,
        amounts: bool = False,
        like: "Graph | None" = None,
    ) -> Any:
        """PyG's `Data`, or with node types its `HeteroData`. Rows are in the graph's index order.

        `x` names the columns that are features, and `y` the label. `split` names the column that
        says train, val or test, or gives their shares. `attributes` are more columns to carry under
        their own names. Each may be a dict by node type. `standardize` scales numeric features to
        mean 0 and variance 1. With `amounts`, a label of whole numbers is a regression target.
        `like` is the graph that a model was trained on, whose encoding of the columns is reused.
        docs/tables.md has the rules.

        >>> people = {"id": ["bob", "ann"], "age": [41, 29], "team": ["red", "blue"]}
        >>> data = gm.read_graph([("ann", "bob")], nodes=people).to_pyg(y="team")
        >>> data.x.tolist(), data.y.tolist(), data.edge_index.tolist()
        ([[29.0], [41.0]], [0, 1], [[0, 1], [1, 0]])
        """
        return to_pyg.data_of(self, NodeChoice(x, y, split, attributes, standardize, amounts, like))

    def neighbors(self, index: int) -> Array:
        """The indices that a node's edges lead to. For an id, take `index_of` first."""
        (index,) = as_indices([index], self.num_nodes, "index")
        rows = self.outgoing()
        return rows.indices[rows.indptr[index] : rows.indptr[index + 1]]

    def outgoing(self, edge_ids: bool = False) -> CSR:
        """The CSR of outgoing edges. With `edge_ids`, it has each arc's `edge_id` too."""
        return self._transposed(edge_ids) if self.by_target else self._own(edge_ids)

    def incoming(self, edge_ids: bool = False) -> CSR:
        """The CSR of incoming edges. A directed graph builds it when first asked."""
        is_own = self.by_target or not self.directed
        return self._own(edge_ids) if is_own else self._transposed(edge_ids)

    def built_rows(self) -> list[CSR]:
        """The rows by source, and those by target if they have been built."""
        return [rows for rows in (self.outgoing(), self._incoming) if rows is not None]

    @property
    def own_rows(self) -> CSR:
        # The side that it was made by, which is always there: incoming rows if `by_target`.
        return self._incoming if self.by_target else self._outgoing

    @property
    def _other_rows(self) -> CSR | None:
        return self._outgoing if self.by_target else self._incoming

    def _own(self, edge_ids: bool) -> CSR:
        if edge_ids:
            with self._lock:
                if self.own_rows.edge_id is None:
                    _take_edge_ids(self.own_rows, self._with_edge_ids())
                    self._edge_id_source = None
        return self.own_rows

    def _transposed(self, edge_ids: bool) -> CSR:
        with self._lock:
            if (rows := self._other_rows) is None:
                rows = transpose(self._own(edge_ids), self._threads)
                setattr(self, "_outgoing" if self.by_target else "_incoming", rows)
            elif edge_ids and rows.edge_id is None:
                _take_edge_ids(rows, transpose(self._own(True), self._threads))
            return rows

    def _with_edge_ids(self) -> CSR:
        rows = self.own_rows
        if self._edge_id_source is None:
            raise InputError(
                f"This graph was made with {option('edge_ids', False)}, so it has no edge ids. "
                "Make it again without that."
            )
        if self._edge_id_source == "positions":
            arcs = len(rows.indices)
            rows = dataclasses.replace(rows, edge_id=np.arange(arcs, dtype=index_type(arcs)))
            return rows if self.directed else with_shared_edge_ids(rows, self._threads)
        edges, merge = self._edge_id_source
        count = len(edges.source)
        # Checked again, as the caller may have written to them since.
        edges = EdgeList(
            as_indices(edges.source, self.num_nodes, "source"),
            as_indices(edges.target, self.num_nodes, "target"),
            None,
            None if edges.time is None else columns.as_times(edges.time, count),
            None if edges.edge_type is None else columns.as_edge_types(edges.edge_type, count)[0],
        )
        edges = edges.reversed() if self.by_target else edges
        nodes, mirror, threads = self.num_nodes, not self.directed, self._threads
        again = build_rows(
            edges, nodes, mirror=mirror, merge=merge, edge_ids=True, threads=threads
        ).rows
        if fingerprint(again.indptr, again.indices) != fingerprint(rows.indptr, rows.indices):
            raise InputError(
                "The arrays given to Graph.from_edges have changed since, so edge ids cannot be "
                "built from them. Make the graph with edge_ids=True, or edge_ids=False."
            )
        again = with_skipped_rows(again, sorted_skips(self._skipped_rows), count)
        return dataclasses.replace(rows, edge_id=again.edge_id)

    def _contents(self) -> storage.GraphData:
        """Everything that a save needs, edge ids included if there are any."""
        contents, _, is_reversed = self.__getstate__()
        if not is_reversed:
            return contents
        # Ids are written out, since in a save positions would be those of the outgoing rows.
        outgoing, incoming = self.outgoing(self.has_edge_ids), self.incoming(self.has_edge_ids)
        return dataclasses.replace(
            contents, outgoing=outgoing, incoming=incoming, edge_ids_are_positions=False
        )

    def for_sampling_forwards(self, edge_ids: bool) -> "Graph":
        """A stand-in, for samplers alone, whose incoming rows are this graph's outgoing ones.

        It claims to be undirected, so that no transpose is ever built or sent.
        """
        rows = self.outgoing(edge_ids)
        contents = storage.GraphData(
            self.id_map, False, self.num_edges, rows, None, self.edge_types
        )
        return Graph(contents, self._threads)

    def prepare_to_share(self) -> None:
        with self._lock:
            self.incoming(edge_ids=isinstance(self._edge_id_source, tuple))
            if not isinstance(self.id_map, SharedIdMap):
                self.id_map = SharedIdMap.of_map(self.id_map)

    def __getstate__(self) -> tuple[storage.GraphData, int | None, bool]:
        """The arguments of `__init__`, so with `by_target` the reversed graph's rows."""
        contents = storage.GraphData(
            self.id_map,
            self.directed,
            self.num_edges,
            self._own(edge_ids=isinstance(self._edge_id_source, tuple)),
            self._other_rows,
            self._edge_types,
            self._edge_id_source == "positions",
            self.node_columns,
        )
        return contents, self._threads, self.by_target

    def __setstate__(self, state: tuple[storage.GraphData, int | None, bool]) -> None:
        Graph.__init__(self, *state)
        for rows in filter(None, (self._outgoing, self._incoming)):
            rows.__post_init__()  # a copy of a read-only array can be written

    def fingerprint(self) -> str:
        rows = self.outgoing()
        return fingerprint(rows.indptr, rows.indices, rows.weight)

    def save(self, folder: store.Folder) -> None:
        """Saves to a folder that `graphmill.load` opens without reading it into memory."""
        with store.saving(folder, storage.KIND) as writer:
            storage.write(writer, self._contents())

    @classmethod
    def from_store(cls, stored: store.Stored) -> Self:
        return cls(storage.read(stored))

    def describe(self) -> dict[str, Any]:
        sizes = (self.id_map, self.directed, self.num_edges, self.edge_types)
        return storage.describe(*sizes, self.own_rows._arrays(), self.node_columns)

    def __repr__(self) -> str:
        kind = ("directed" if self.directed else "undirected") + ", weighted" * self.weighted
        return (
            f"<Graph: {counted(self.num_nodes, 'node')}, {counted(self.num_edges, 'edge')}, {kind}>"
        )


def _is_by_target(by: Any, directed: Any) -> bool:
    """An undirected graph's two sides are the same rows."""
    if not isinstance(by, str) or by not in ("source", "target"):
        raise InputError(f'by is {quote(by)}, but must be "source" or "target".')
    return by == "target" and columns.checked_direction(directed)


def _take_edge_ids(rows: CSR, same_rows: CSR) -> None:
    """In place, so that the graph and its samplers go on holding, and sharing, one object."""
    object.__setattr__(rows, "edge_id", same_rows.edge_id)
