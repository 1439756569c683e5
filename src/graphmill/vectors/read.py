"""Reads vectors: word2vec's text and binary files, GloVe's, and every other format of `export`.

Content decides the format, except that Angel's and the projector's files look like GloVe's, and so
need their names too. The sizes in a header are checked against what follows, and never used to
allocate.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, check_fits
from graphmill.base.errors import InputError, option, printable, quote
from graphmill.base.messages import counted, log, warn
from graphmill.base.paths import as_path
from graphmill.base.settings import MAX_DIM, setting, threads_setting
from graphmill.base.threads import ordered_map
from graphmill.ids.id_map import IdMap
from graphmill.io import parts, sources
from graphmill.io.options import MAX_ID_BYTES, ReadOptions
from graphmill.vectors import read_tables
from graphmill.vectors.read_tables import VectorBlock
from graphmill.vectors.storage import EmbeddingExtras

_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?[ \t]*(\d{1,30})[ \t]+(\d{1,30})[ \t\r]*\n")
_NUMBER = re.compile(rb"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:[-+]?(nan|inf|infinity))")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_SAMPLE_BYTES = 1 << 19
_FORMS = "word2vec's format, GloVe's, or another that export writes"
# Angel's and Harp's files, with lines `id:v1 v2 ...`.
_SLICE_NAME = re.compile(r"(^|[/\\])(part|W|H)-(\d+)$")
_SLICE_LINE = re.compile(rb"([^\s:]+) ?: ?[-+]?\.?\d[^:]*")


@dataclass(frozen=True, kw_only=True, eq=False)
class VectorReadOptions(ReadOptions):
    limit: int | None = setting(None, "Read only the first so many vectors.", at_least=1)
    threads: int | None = threads_setting()


def read_vector_file(
    path: Any, settings: VectorReadOptions
) -> tuple[IdMap, Array, EmbeddingExtras]:
    limit = settings.limit
    if isinstance(path, str | os.PathLike) and _is_projector(as_path(path) / "vectors.tsv"):
        path = as_path(path) / "vectors.tsv"
    with contextlib.closing(parts.open_all(path, _only_file)) as files:
        name = (opened := next(files)).name
        types = trained = declared = None
        if opened.kind == "parquet":
            form, (blocks, types, trained) = "Parquet", read_tables.open_parquet(opened, limit)
        else:
            form, declared, blocks = _open(path, opened, files, settings)
        wanted = min(limit or 2**63, 2**63 if declared is None else declared + 1)
        where = parts.name_of(path) if form == "slices" else name
        kept = list(_first_rows(blocks, wanted, where))
        if form != "slices" and next(files, None):
            raise _several_files(path)
    count = sum(len(vectors) for _, vectors in kept)
    if declared is not None and count != min(declared, limit or declared):
        found = "more" if count > declared else f"{count:,}"
        raise InputError(
            f"{name} declares {counted(declared, 'vector')}, but holds {found}. "
            "Fetch it again, or correct its first line."
        )
    if not count:
        raise InputError(f"{name} holds no vectors. Name a file in {_FORMS}.")
    id_map, vectors, extras = _sorted(kept, name, types, trained)
    log.info(f"Read {name} ({form}): {counted(len(vectors), 'vector')} of {vectors.shape[1]}.")
    return id_map, vectors, extras


def holds_vectors(path: Path) -> bool:
    """Whether it is a file, or a folder that `export` wrote, rather than a saved model."""
    return path.is_file() or any(path.glob("part-0000[0-9]")) or _is_projector(path / "vectors.tsv")


def _is_projector(path: Path) -> bool:
    return path.name == "vectors.tsv" and os.path.isfile(path.with_name("metadata.tsv"))  # noqa: PTH113  # Path's raises for a name that is too long


def _open(
    path: Any, opened: parts.Opened, rest: Iterator[parts.Opened], settings: VectorReadOptions
) -> tuple[str, int | None, Iterator[VectorBlock]]:
    """The format's name, the number of vectors that the file declares, and its blocks."""
    stream, name, head = opened.stream, opened.name, opened.stream.peek(_SAMPLE_BYTES)
    file = as_path(path) if isinstance(path, str | os.PathLike) else None
    if opened.kind == "npy":
        return "npy", None, read_tables.npy_blocks(file, name, settings.encoding)
    if opened.kind != "text":
        raise InputError(
            f"{name} is {opened.kind}, but must be in {_FORMS}. "
            "In Python, Embedding(ids, vectors) takes any arrays."
        )
    if file and _is_projector(file):
        return "projector", None, read_tables.projector_blocks(file, stream, settings.encoding)
    if read_tables.CSV_HEADER.match(head):
        return "CSV", None, read_tables.csv_blocks(stream, settings.encoding)
    if _is_slice(head, name):
        return "slices", None, _slice_blocks(path, itertools.chain([opened], rest), settings)
    if (header := _HEADER.match(head)) and _is_binary(head[header.end() :], int(header[2]), name):
        count, dim = _declared_sizes(header, name, settings)
        stream.read(header.end())
        return "word2vec binary", count, _binary_blocks(stream, dim, settings.encoding)
    declared, blocks = _open_text(stream, settings)
    return "text" if declared is None else "word2vec text", declared, blocks


def _several_files(path: Any) -> InputError:
    return InputError(f"{parts.name_of(path)} names several files. Name one of them.")


def _only_file(name: str, files: dict[str, parts.FilePart]) -> list[parts.FilePart]:
    if len(files) > 1 and not all(re.fullmatch(r"part-\d+", Path(each).name) for each in files):
        example = printable(f"{name}/{next(iter(files))}")
        raise InputError(f"{name} holds {len(files):,} files. Name one of them, like {example}.")
    _refuse_gap(name, list(files), first=0)
    return list(files.values())


def _refuse_gap(where: str, names: list[str], first: int | None = None) -> None:
    """Numbered files must run on without a gap, from `first` or else from the lowest."""
    found = [match for name in names if (match := _SLICE_NAME.search(name))]
    numbers = sorted({int(match[3]) for match in found})
    for expected, number in enumerate(numbers, min(numbers, default=0) if first is None else first):
        if number != expected:
            prefix, digits = found[0][2], min(len(match[3]) for match in found)
            raise InputError(
                f"{where} lacks {prefix}-{expected:0{digits}}, so some vectors are missing. "
                "Fetch that file, or export again."
            )


def _is_binary(body: bytes, dim: int, name: str) -> bool:
    # Raw floats could spell one number by chance, so short vectors need several lines as proof.
    lines = body.lstrip().splitlines()[: 1 if dim > 2 else 4]
    if all(_split_line(line, dim) for line in lines if line.strip()):
        return False
    has_raw_bytes = _CONTROL.search(body) or "\ufffd" in body[: 8 * dim].decode(errors="replace")
    return bool(has_raw_bytes) or ".bin" in name[-9:].lower()


def _declared_sizes(
    header: re.Match[bytes], name: str, settings: VectorReadOptions
) -> tuple[int, int]:
    count, dim = int(header[1]), int(header[2])
    _check_dim(dim, name)
    check_fits(
        4 * dim * min(count, settings.limit or count),
        f"The {count:,} vectors that {name} declares",
        "Check its first line, or read part of it with read_vectors(path, limit=...).",
    )
    return count, dim


def _check_dim(dim: int, name: str) -> None:
    if not 0 < dim <= MAX_DIM:
        raise InputError(
            f"{name} begins with vectors of {dim:,} numbers, but they must have from 1 to "
            f"{MAX_DIM:,}. Name a file in {_FORMS}."
        )


def _first_rows(blocks: Iterator[VectorBlock], wanted: int, where: str) -> Iterator[VectorBlock]:
    for ids, vectors in blocks:
        _check_dim(vectors.shape[1], where)
        if not (is_finite := np.isfinite(vectors).all(axis=1)).all():
            raise InputError(
                f"{where}: the vector of {quote(ids[int(is_finite.argmin())].as_py())} holds NaN "
                "or infinity. The training that made it diverged, or the file is damaged."
            )
        yield ids[:wanted], vectors[:wanted]
        if (wanted := wanted - len(vectors)) <= 0:
            return


def _numbered(ids: Any, types: Any) -> tuple[IdMap, Array]:
    """The map of the ids, and the row of each. Node types come in the order of the file."""
    if types is None:
        id_map, (rows,) = IdMap.of(ids)
        return id_map, rows
    encoded = types.dictionary_encode()
    numbers, names = arrow.to_numbers(encoded.indices), encoded.dictionary.tolist()
    members = [np.flatnonzero(numbers == number) for number in range(len(names))]
    found = IdMap.of_each(*(arrow.take(ids, each) for each in members))
    id_map = IdMap.joined({name: each for name, (each, _) in zip(names, found, strict=True)})
    rows = np.empty(len(ids), np.int64)
    for name, places, (_, indices) in zip(names, members, found, strict=True):
        rows[places] = id_map.bounds(name)[0] + indices
    return id_map, rows


def _sorted(
    blocks: list[VectorBlock], name: str, types: Any, trained: Array | None
) -> tuple[IdMap, Array, EmbeddingExtras]:
    """Empties `blocks` as it goes, so that their memory can be used again."""
    import pyarrow as pa

    id_map, rows = _numbered(pa.concat_arrays([ids for ids, _ in blocks]), types)
    is_first = np.zeros(len(rows), bool)
    is_first[np.unique(rows, return_index=True)[1]] = True
    if repeats := len(rows) - len(id_map):
        (example,) = id_map.take([rows[is_first.argmin()]])
        warn(
            f"{name} repeats {counted(repeats, 'id')}, such as {quote(example)}. "
            "The first vector of each is kept."
        )
    vectors, stop = np.empty((len(id_map), blocks[0][1].shape[1]), np.float32), len(rows)
    while blocks:
        block = blocks.pop()[1]
        own = slice(stop - len(block), stop)
        vectors[rows[own][is_first[own]]] = block[is_first[own]]
        stop = own.start
    order = rows[is_first]
    trained = None if trained is None else trained[is_first][np.argsort(order)]
    return id_map, vectors, EmbeddingExtras(order=order, trained=trained)


# Text


def _open_text(
    stream: parts.Stream, settings: VectorReadOptions
) -> tuple[int | None, Iterator[VectorBlock]]:
    blocks = sources.line_blocks(stream, settings.encoding)
    first = next((block for block in blocks if not block.data.isspace()), None)
    if first is None:
        return None, iter(())
    data = first.data.lstrip()
    line = first.line + first.data.count(b"\n", 0, len(first.data) - len(data))
    count: int | None = None
    if header := _HEADER.match(data):
        count, dim = _declared_sizes(header, stream.name, settings)
        data, line = data[header.end() :], line + 1
    else:
        dim = _numbers_at_end(data[: data.index(b"\n")].split())
        if not dim:
            raise InputError(
                f"{stream.name}, line {line}: {quote(data.splitlines()[0].decode())} is not an id "
                f"and numbers with blanks between. Name a saved model, or a file in {_FORMS}."
            )
        _check_dim(dim, stream.name)
    rest = itertools.chain([replace(first, data=data, line=line)], blocks)
    return count, ordered_map(lambda block: _parse(block, dim), rest, settings.threads)


def _is_slice(head: bytes, name: str) -> bool:
    """GloVe's lines can look the same, with ids like user:1, but then "user" comes again."""
    if not _SLICE_NAME.search(name):
        return False
    lines = [_SLICE_LINE.fullmatch(line) for line in head.split(b"\n")[:-1]]
    return 0 < len({line[1] for line in lines if line}) == len(lines)


def _slice_blocks(
    path: Any, files: Iterator[parts.Opened], settings: VectorReadOptions
) -> Iterator[VectorBlock]:
    dim, names = 0, []
    for opened in files:
        names.append(opened.name)
        if not _SLICE_NAME.search(opened.name):
            raise _several_files(path)
        for block in sources.line_blocks(opened.stream, settings.encoding):
            data = block.data.replace(b":", b" ")
            dim = dim or len(data[: data.index(b"\n")].split()) - 1
            _check_dim(dim, opened.name)
            yield _parse(replace(block, data=data), dim)
    _refuse_gap(parts.name_of(path), names)


def _numbers_at_end(words: list[bytes]) -> int:
    return sum(1 for _ in itertools.takewhile(_NUMBER.fullmatch, reversed(words[1:])))


def _split_line(line: bytes, dim: int) -> list[bytes] | None:
    """The id and the numbers. Some of GloVe's ids hold blanks, such as ". . ."."""
    if _numbers_at_end(line.split()) != dim:
        return None
    words = line.strip().rsplit(None, min(dim, MAX_DIM))
    # A number after the first word is a damaged value, not part of an id.
    inner = words[0].split()[1:]
    return None if any(re.match(rb"[-+]?\.?\d[\d.,eE+-]*.?$", word) for word in inner) else words


def _parse(block: sources.TextBlock, dim: int) -> VectorBlock:
    import pyarrow as pa
    import pyarrow.compute as pc

    text = arrow.from_packed(np.array([0, len(block.data)], np.int64), block.data)
    lines = pc.ascii_trim_whitespace(pc.split_pattern(text, "\n").flatten())
    split = pc.ascii_split_whitespace(lines.filter(pc.binary_length(lines).cast(pa.bool_())))
    if (np.diff(arrow.to_numbers(split.offsets)) == dim + 1).all():
        words = split.flatten()
        is_id = arrow.from_numbers(np.tile(np.arange(dim + 1) == 0, len(split)))
        with contextlib.suppress(pa.ArrowInvalid):
            numbers = arrow.to_numbers(words.filter(pc.invert(is_id)).cast(pa.float32()))
            return words.filter(is_id), numbers.reshape(-1, dim)
    return _parse_by_line(block, dim)


def _parse_by_line(block: sources.TextBlock, dim: int) -> VectorBlock:
    """For a block with something odd in it, which this either accepts or names."""
    import pyarrow as pa

    ids, vectors = [], []
    for number, line in enumerate(block.data.split(b"\n"), block.line):
        if not line.strip():
            continue
        if not (words := _split_line(line, dim)):
            values = line.split()[1:]
            odd = next((value for value in values if not _NUMBER.fullmatch(value)), None)
            fault = f"there are {len(values):,} numbers after the id, not {dim:,}"
            fault = fault if odd is None else f"{quote(odd.decode())} is not a number"
            raise InputError(f"{block.name}, line {number}: {fault}. Fix or remove that line.")
        ids.append(words[0])
        vectors.append(np.array(words[1:], np.float64))
    with np.errstate(over="ignore"):
        return pa.array(ids, pa.large_string()), np.array(vectors, np.float32).reshape(-1, dim)


# Binary


def _binary_blocks(stream: parts.Stream, dim: int, encoding: str | None) -> Iterator[VectorBlock]:
    """A record is an id, a space and raw floats. Only some writers add a newline."""
    data, size, done = b"", 4 * dim, 0
    while more := stream.read(sources.BLOCK_BYTES):
        data, at, ids, starts = data + more, 0, [], []
        while 0 < (start := data.find(b" ", at) + 1) <= len(data) - size:
            ids.append(data[at : start - 1].lstrip(b"\r\n"))
            starts.append(start)
            at = start + size
        # With a wrong size, floats soon get read as ids, and some of their bytes give that away.
        if len(data) - at > MAX_ID_BYTES + size or re.search(rb"[\0\n]", b" ".join(ids)):
            raise InputError(
                f"{stream.name} does not hold vectors of {dim:,} floats, as its first line "
                "declares. Fetch or make it again."
            )
        if ids:
            windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(data, np.uint8), size)
            words = arrow.from_strings(_decoded(ids, encoding, stream.name))
            yield words, windows[starts].view("<f4")
        data, done = data[at:], done + len(ids)
    if data.strip():
        raise InputError(f"{stream.name} is cut short in vector {done + 1:,}. Fetch it again.")


def _decoded(ids: list[bytes], encoding: str | None, name: str) -> list[str]:
    try:
        return b" ".join(ids).decode(encoding or "utf-8").split(" ")
    except UnicodeError:
        raise InputError(
            f"{name} has an id that is not valid {encoding or 'utf-8'}. Name its "
            f"{option('encoding')}. If word2vec has cut long words in mid-character, "
            f"{option('encoding', 'latin-1')} keeps every byte."
        ) from None
