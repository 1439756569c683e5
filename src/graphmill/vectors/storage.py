"""A saved embedding: its ids and vectors, and what training leaves beside them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from graphmill.base.arrays import Array, memory_limit
from graphmill.base.mapped import mark_streamed
from graphmill.ids.id_map import IdMap
from graphmill.store import Stored, Writer

KIND = "embedding"
WriteArray = Callable[[str, Array], None]


@dataclass(frozen=True, eq=False)
class EmbeddingExtras:
    # The context (output) matrix, for warm starts.
    context: Array | None = None
    # The rows as exports should list them, such as frequent words first.
    order: Array | None = None
    # Which rows were trained, unless all were.
    trained: Array | None = None
    # A sample of the training edges as sorted pair keys, which shows leaks and repeated data.
    edges: Array | None = None
    # How many "edges" or "words" it has been trained on, if that is known.
    data_size: dict[str, int] = field(default_factory=dict)

    def arrays(self) -> dict[str, Array]:
        return {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray)}

    def write(self, writer: Writer, write_array: WriteArray) -> None:
        writer.meta["data_size"] = self.data_size
        for name, array in self.arrays().items():
            write_array(name, array)


def read(stored: Stored) -> tuple[IdMap, Array, EmbeddingExtras]:
    id_map = IdMap.read(stored, "ids")
    rows = len(id_map)
    vectors = stored.array("vectors", np.float32, (rows, None))
    context = stored.array("context", np.float32, (rows, None)) if "context" in stored else None
    order = stored.array("order", (np.int32, np.int64), (rows,)) if "order" in stored else None
    trained = stored.array("trained", np.bool_, (rows,)) if "trained" in stored else None
    edges = stored.array("edges", np.uint64, (None,)) if "edges" in stored else None
    size = stored.meta.get("data_size", {})
    if order is not None and not np.array_equal(np.sort(order), np.arange(rows)):
        raise stored.damaged("order does not list each row once")
    if edges is not None and len(edges) and int(edges.max()) >= rows**2:
        raise stored.damaged("edges names a row that does not exist")
    if not isinstance(size, dict) or not all(type(n) is int and n > 0 for n in size.values()):
        raise stored.damaged("data_size is not a count")
    with stored.understood():
        if "partitions" in stored.meta["settings"] or 2 * vectors.nbytes > (
            memory_limit() or 1 << 62
        ):
            mark_streamed(vectors, context)
    return id_map, vectors, EmbeddingExtras(context, order, trained, edges, size)
