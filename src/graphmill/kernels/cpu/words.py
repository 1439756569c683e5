"""Splits text into words and numbers them, and thins out frequent words for training.

Words are numbered within one block of text, through a hash table small enough to stay in cache, so
blocks need nothing from one another. The caller merges the blocks' far fewer distinct words.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import prefetch, unsigned
from graphmill.kernels.cpu.random import below, draw, mix

END = -1


@inline
def _is_space(byte: Any) -> Any:
    return (byte == 32) | ((byte >= 9) & (byte <= 13))


@kernel
def split(
    text: Array, table: Array, tokens: Array, spelling: Array, ends: Array
) -> tuple[int, int]:
    """Writes a word's number for each word of `text`, and END for each line that had any.

    Word i and a space are `spelling[ends[i]:ends[i + 1]]`. `table` is zeros, a power of two long.
    Returns the counts of tokens and of distinct words, or (-1, -1) if `table` is too short.
    """
    count = words = at = 0
    mask, ends[0], open_line = unsigned(len(table) - 1), 0, False
    while at < len(text):
        if _is_space(text[unsigned(at)]):
            if text[unsigned(at)] == 10 and open_line:
                tokens[unsigned(count)], open_line = END, False
                count += 1
            at += 1
            continue
        start, bits = at, np.uint64(0)
        while at < len(text) and not _is_space(text[unsigned(at)]):
            bits = (bits + text[unsigned(at)] + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
            at += 1
        slot, length = mix(bits) & mask, at - start
        while table[slot]:
            known = ends[unsigned(table[slot] - 1)]
            same = ends[unsigned(table[slot])] - known == length + 1
            for i in range(length if same else 0):
                same &= spelling[unsigned(known + i)] == text[unsigned(start + i)]
            if same:
                break
            slot = (slot + np.uint64(1)) & mask
        if not table[slot]:
            if 2 * words >= len(table):
                return -1, -1
            for i in range(length):
                spelling[unsigned(ends[words] + i)] = text[unsigned(start + i)]
            spelling[unsigned(ends[words] + length)] = 32
            ends[words + 1] = ends[words] + length + 1
            words += 1
            table[slot] = words
        tokens[unsigned(count)], open_line = table[slot] - 1, True
        count += 1
    return count, words


@kernel
def thin_out(tokens: Array, fates: Array, stream: Any, out: Array) -> int:
    """Writes the rows of the tokens that stay, and returns how many do.

    Token t has the row `fates[t + 1, 0]` and stays with probability `fates[t + 1, 1]` / 2^30.
    """
    kept = 0
    for i in range(len(tokens)):
        prefetch(fates, 2 * (tokens[unsigned(min(i + 16, len(tokens) - 1))] + 1))
        word = unsigned(tokens[i] + 1)
        out[unsigned(kept)] = fates[word, 0]
        kept += below(draw(stream, i), 2**30) < fates[word, 1]
    return kept
