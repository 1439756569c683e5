"""Examples from text of any size, for word2vec: the vocabulary, subsampling and windows.

The text is read once. Its words become numbers, which go to an unnamed temporary file, four bytes
each; epochs then read chunks of that. So a pipe or a generator serves as well as a file, nothing is
decompressed twice, and a checkpoint can resume at any chunk. Memory holds only the vocabulary.
"""

import itertools
import os
import tempfile
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, fingerprint
from graphmill.base.errors import InputError, option, quote
from graphmill.base.messages import log, progress_bar
from graphmill.base.paths import as_path
from graphmill.base.rng import rng_key
from graphmill.base.threads import ordered_map, spans
from graphmill.distributed.group import Group
from graphmill.embedding.backend import EmbeddingBackend
from graphmill.embedding.examples import Examples, ExampleSource, chunk_size
from graphmill.embedding.negatives import ExampleBuilder
from graphmill.embedding.settings import TextSettings
from graphmill.ids.id_map import IdMap
from graphmill.ids.matching import rows_of
from graphmill.kernels import cpu
from graphmill.store import Folder
from graphmill.vectors.model import Embedding

_END, _CERTAIN = -1, 2**30
_WORDS_PER_BLOCK = 1 << 18


@dataclass(frozen=True)
class _TokenBlock:
    """Tokens as positions in `words`, with -1 after each sentence."""

    tokens: Array
    words: list[str]
    # Whether -1 was among them as an integer, rather than as text.
    has_minus_one: bool = False


@dataclass
class _Padding:
    """Tells the -1 that `random_walks` puts after a dead end from a word, by all of the text."""

    precedes_a_word: bool = False
    repeats: bool = False
    is_integer: bool = False

    def observe(self, block: _TokenBlock, tokens: Array, number: int) -> None:
        if not self.precedes_a_word:
            following = tokens[1:][tokens[:-1] == number]
            self.precedes_a_word = bool(((following != number) & (following != _END)).any())
            self.repeats |= bool((following == number).any())
            self.is_integer |= block.has_minus_one

    def is_padding(self, words: Iterable[str]) -> bool:
        negatives = (word for word in words if word[:1] == "-" and word != "-1")
        return not self.precedes_a_word and (
            self.repeats or (self.is_integer and not any(negatives))
        )


class Corpus(ExampleSource):
    def __init__(
        self,
        text: Any,
        settings: TextSettings,
        backend: EmbeddingBackend,
        older: Embedding | None,
        near: Folder | None,
    ) -> None:
        self._settings, self._backend, self._lock = settings, backend, threading.Lock()
        self._file = tempfile.TemporaryFile(dir=folder_near(near))  # noqa: SIM115
        try:
            self._prepare(text, older)
        except BaseException:
            self._file.close()
            raise

    def close(self) -> None:
        self._file.close()

    def _prepare(self, text: Any, older: Embedding | None) -> None:
        settings = self._settings
        words, counts, checksum, pairs = self._spool(_blocks(text, settings))
        if not words:
            raise InputError("The text has no words. Give it a sentence on each line.")
        spelled, kept = arrow.from_strings(words), counts >= settings.min_count
        del words
        known = [] if older is None else [arrow.as_text(older.id_map.to_arrow())]
        if older is not None:
            kept |= rows_of(older.id_map, spelled) >= 0
        kept &= counts > 0
        if not kept.any():
            raise InputError(
                f"No word occurs {settings.min_count:,} times; the most frequent, "
                f"{quote(spelled[int(counts.argmax())])}, occurs {counts.max():,} times. "
                f"Lower {option('min_count')}."
            )
        if not pairs:
            raise InputError(
                "No sentence has two words, so there is nothing to learn from. Give each sentence "
                "as a list of words, or as a line with spaces between them."
            )
        self.id_map, (rows, *_) = IdMap.of(spelled.filter(arrow.from_numbers(kept)), *known)
        frequencies = np.zeros(len(self.id_map), np.int64)
        frequencies[rows] = counts[kept]
        self.unit, self.size, self.occurs = "words", int(counts.sum()), frequencies > 0
        self.order = np.argsort(-frequencies, kind="stable")
        self.fingerprint = f"{checksum:08x}{fingerprint(rows, frequencies)}"
        self._builder = ExampleBuilder(
            frequencies, settings.negative_power, settings.negative, self._backend
        )

        # For -1 and then each word: its row, and its chance of surviving subsampling.
        self._lookup = np.zeros((1 + len(counts), 2), np.int32)
        self._lookup[0] = _END, _CERTAIN
        self._lookup[1:][kept] = np.column_stack([rows, _chances(counts[kept], settings.subsample)])
        inputs = 1 if settings.cbow else settings.window
        self._per_chunk = max(64, chunk_size(self._tokens, settings.dim, settings.negative, inputs))
        self.chunks = -(-self._tokens // self._per_chunk)
        log.info(
            f"Read {counts.sum():,} words, {np.count_nonzero(counts):,} of them distinct. "
            f"{len(self.id_map):,} get vectors."
        )

    def _spool(self, blocks: Iterable[_TokenBlock]) -> tuple[list[str], Array, int, bool]:
        """Writes the tokens, with words numbered by first appearance. Returns the words, their
        counts (0 for padding), a checksum, and whether any word has another beside it."""
        number_of: dict[str, int] = defaultdict(itertools.count().__next__)
        counts, checksum, sentences, self._tokens = np.zeros(0, np.int64), 0, 0, 0
        padding = _Padding()
        with progress_bar("Reading", None) as show:
            for block in blocks:
                numbers = np.fromiter(map(number_of.__getitem__, block.words), np.int32)
                if len(number_of) > len(counts):
                    counts = np.pad(counts, (0, len(number_of)))
                counts[numbers] += np.bincount(block.tokens + 1, minlength=1)[1:]
                tokens = np.append(numbers, np.int32(_END)).take(block.tokens)
                sentences += int(np.count_nonzero(tokens == _END))
                if "-1" in number_of:
                    padding.observe(block, tokens, number_of["-1"])
                checksum = zlib.crc32(tokens.data, checksum)
                self._file.write(tokens.data)
                self._tokens += len(tokens)
                show(0, f"{self._tokens:,} words")
        if "-1" in number_of and padding.is_padding(number_of):
            counts[number_of["-1"]] = 0
            log.info("-1 only ends sentences, so it is taken for padding and gets no vector.")
        return list(number_of), counts[: len(number_of)], checksum, int(counts.sum()) > sentences

    def examples(self, key: np.uint64, chunk: int, count: int = 1) -> Examples:
        rows = np.concatenate([self._rows(key, each) for each in range(chunk, chunk + count)])
        tokens, settings = self._backend.upload(rows), self._settings
        return self._builder.for_windows(
            rng_key(int(key), chunk), tokens, settings.window, settings.cbow
        )

    def _rows(self, key: np.uint64, chunk: int) -> Array:
        # Chunks come in a new order each epoch, in case the text is sorted by topic.
        place = np.empty(1, np.int64)
        cpu.walks.fill_starts(rng_key(int(key), "chunks"), chunk, self.chunks, place)
        with self._lock:
            self._file.seek(4 * self._per_chunk * int(place[0]))
            tokens = np.frombuffer(self._file.read(4 * self._per_chunk), np.int32)
        rows = np.empty(len(tokens) + 1, np.int32)
        kept = cpu.words.thin_out(tokens, self._lookup, rng_key(int(key), chunk, "thinning"), rows)
        rows[kept] = _END
        return rows[: kept + 1]


def _chances(counts: Array, subsample: float) -> Array:
    """Each word's chance of staying, out of 2^30, by the formula of the word2vec program."""
    ratio = subsample * counts.sum() / counts if subsample else np.ones(len(counts))
    return np.ceil(np.minimum(np.sqrt(ratio) + ratio, 1) * _CERTAIN).astype(np.int32)


def folder_near(checkpoint: Folder | None) -> Path | None:
    """Somewhere on the checkpoints' disk, since the system's temporary folder may be in memory."""
    if checkpoint is None or "TMPDIR" in os.environ:
        return None
    path = as_path(checkpoint).absolute()
    nearest = next(folder for folder in (path, *path.parents) if folder.is_dir())
    return nearest if os.access(nearest, os.W_OK | os.X_OK) else None


def _blocks(text: Any, settings: TextSettings) -> Iterator[_TokenBlock]:
    is_paths = (
        isinstance(text, list | tuple) and text and all(isinstance(x, os.PathLike) for x in text)
    )
    if isinstance(text, str | os.PathLike) or is_paths:
        from graphmill.io import sources

        if text == "-" and Group.of(settings.group).size > 1:
            raise InputError("Several processes cannot share standard input. Name a file.")
        lines = sources.line_blocks(text, encoding=settings.encoding, long_lines=True)
        return ordered_map(lambda block: _split(block.data), lines, settings.threads)
    if isinstance(text, Mapping) or hasattr(text, "columns"):  # these would yield their names
        raise InputError(f"The text is a {type(text).__name__}. Give its column of sentences.")
    if not isinstance(text, Iterable) or isinstance(text, bytes):
        raise InputError(
            f"The text is a {type(text).__name__}, but must be a path, or an iterable of sentences."
        )
    return _sentence_blocks([text] if getattr(text, "ndim", None) == 2 else text)


def _split(data: bytes) -> _TokenBlock:
    text, table_size = np.frombuffer(data, np.uint8), 1 << 17
    tokens, spelling = np.empty(len(text), np.int32), np.empty(len(text) + 1, np.uint8)
    ends = np.empty(len(text) // 2 + 2, np.int64)
    while True:
        count, words = cpu.words.split(text, np.zeros(table_size, np.int32), tokens, spelling, ends)
        if count >= 0:
            return _TokenBlock(
                tokens[:count], spelling[: ends[words]].tobytes().decode().split(" ")[:-1]
            )
        table_size *= 8


def _sentence_blocks(sentences: Iterable[Any]) -> Iterator[_TokenBlock]:
    """Words in a list are taken as they are, spaces and all; numbers stand for their digits."""
    words: list[Any] = []
    ends: list[int] = []
    for number, sentence in enumerate(sentences, 1):
        if getattr(sentence, "ndim", None) == 2:
            if words:
                yield _numbered(words, ends)
                words, ends = [], []
            yield from _batch_blocks(sentence)
            continue
        if isinstance(sentence, str):
            sentence = [word.decode() for word in sentence.encode(errors="replace").split()]
        elif not isinstance(sentence, Iterable) or isinstance(sentence, bytes):
            raise InputError(
                f"Sentence {number} is {quote(sentence)}, but must be a list of words or a string."
            )
        before = len(words)
        words.extend(sentence.tolist() if hasattr(sentence, "tolist") else sentence)
        if len(words) > before:
            ends.append(len(words))
        if len(words) >= _WORDS_PER_BLOCK:
            yield _numbered(words, ends)
            words, ends = [], []
    if words:
        yield _numbered(words, ends)


def _batch_blocks(batch: Any) -> Iterator[_TokenBlock]:
    """An array or a tensor with a sentence in each row, as `random_walks` yields."""
    rows = np.asarray(batch.cpu() if hasattr(batch, "cpu") else batch)
    if rows.dtype.kind not in "iu" or not rows.size:
        yield from _sentence_blocks(rows)
        return
    length = rows.shape[1]
    for span in spans(len(rows), _WORDS_PER_BLOCK // length + 1):
        words = rows[slice(*span)].ravel()
        ends = np.arange(length, len(words) + 1, length)
        yield _encoded(arrow.from_numbers(words), ends, -1 in words)


def _numbered(words: list[Any], ends: list[int]) -> _TokenBlock:
    import pyarrow as pa

    try:
        column = pa.array(words, pa.large_string())
    except (pa.ArrowException, UnicodeError):
        column = None
    if column is not None and not column.null_count:
        return _encoded(column, ends, False)
    column = pa.array(list(map(_written, words)), pa.large_string())
    return _encoded(column, ends, -1 in words)


def _encoded(words: Any, ends: Any, has_minus_one: bool) -> _TokenBlock:
    encoded = words.dictionary_encode()
    tokens = np.insert(arrow.to_numbers(encoded.indices), ends, _END)
    return _TokenBlock(tokens, arrow.as_text(encoded.dictionary).tolist(), has_minus_one)


def _written(word: Any) -> str:
    if isinstance(word, str | int | np.integer):
        return str(word).encode(errors="backslashreplace").decode()
    raise InputError(f"The word {quote(word)} is a {type(word).__name__}. Give text or integers.")
