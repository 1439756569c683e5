"""A feature store's rows for one card: the most used on it, and the rest in pinned host memory."""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array, as_indices
from graphmill.base.errors import option
from graphmill.base.threads import spans
from graphmill.kernels.cuda.card import Card, Tensor, open_card
from graphmill.sampling import feature_cache

_BYTES_PER_UPLOAD = 1 << 26
_WORDS = {16: "uint4", 8: "u64", 4: "u32", 2: "u16", 1: "u8"}


def checked_indices(card: Card, indices: Any, rows: int) -> Tensor:
    """Indices from anywhere, on the card. Checking those that lie there costs one wait."""
    torch = card.torch
    if (
        getattr(indices, "is_cuda", False)
        and indices.dtype in (torch.int32, torch.int64)
        and indices.dim() == 1
        and len(indices)
    ):
        lowest, highest = torch.stack([indices.min(), indices.max()]).tolist()
        if lowest >= 0 and highest < rows:
            return card.upload(indices, np.int64)
    return card.upload(as_indices(indices, rows, "indices", "rows of features"), np.int64)


class CardFeatures:
    """`rows` holds the bytes of each row, and `hot` lists, in order, those to keep on the card."""

    def __init__(self, card: Card, rows: Array, hot: Array) -> None:
        self.card, (self._count, self._width) = card, rows.shape
        self._rows: Any = None
        self._cache = self._index = None
        if self._width and len(hot) < len(rows):
            remedy = f"Or make cache_size hold all rows, or use {option('device', 'cpu')}."
            self._rows = card.pin(rows, "the features", remedy)
        with card.memory_for("the cache", "Lower cache_size.", len(hot) * self._width):
            cache = card.empty((len(hot), self._width), np.uint8)
            for start, stop in spans(len(hot), 1 + _BYTES_PER_UPLOAD // max(self._width, 1)):
                cache[start:stop].copy_(card.torch.from_numpy(rows[hot[start:stop]]))
            if self._rows is None:
                self._rows = cache
            elif len(hot):
                index = feature_cache.index_of_cache(hot, len(rows))
                self._cache, self._index = cache, card.upload(index.view(np.int64))
        aligned = self._width | self._rows.data_ptr()
        self._word = next(size for size in _WORDS if aligned % size == 0)

    def gather(self, indices: Any, dtype: Any, shape: tuple[int, ...]) -> Tensor:
        """The rows at `indices`, each of this type and shape."""
        card = open_card(self.card.name)  # which refuses a forked child
        with card.memory_for("the rows of a batch", "Lower cache_size or the batch size."):
            wanted = checked_indices(card, indices, self._count)
            out = card.empty((len(wanted), *shape), dtype)
        words, gather = self._width // self._word, card.kernels("gather", WORD=_WORDS[self._word])
        given = (self._rows, self._cache, self._index, words, wanted, len(wanted))
        gather.gather(*given, out, threads=len(wanted) * words)
        return out
