"""Turns a click log's cells into codes, packs them into rows, and makes features of those.

A column's kind is known only once the whole log has been read, so a code keeps what any kind needs,
in 64 bits. A number is its double. The bit patterns of NaN hold the rest: `MISSING`, a time in
seconds above `TIME`, or a hash of text above `TEXT`.

A packed row is its length in words, its label and weight as two floats, a code for each column, and
then pairs: (column, tag) and then (`WORDS` + column, word) in a table, and (key, value) in lines of
features.
"""

import math
from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.lanes import load_word
from graphmill.kernels.cpu.primitives import prefetch, select, unsigned
from graphmill.kernels.cpu.random import draw, mix

MISSING, TIME, TEXT = (np.uint64(top << 48) for top in (0x7FF8, 0x7FFA, 0xFFF8))
# No code is near this.
WORDS = np.uint64(0x7FF9 << 48)
HEADER = 2
# Which cells are plain numbers: not 1.001; any; or only those that a typed column would print.
WITHOUT_POINT, WITH_POINT, VERBATIM = range(3)
# What `encode_text` marks in a cell that stays text. It may be a date or a formatted number, or a
# list; or it has more than ASCII.
IS_TEXT, MAY_BE_VALUE, MAY_BE_LIST, IS_WIDE = 1, 2, 4, 8
_UNREAD = 16
# How a feature comes from a column.
BY_VALUE, BY_BIN, BY_TAG, BY_WORD, AS_KEY = range(5)
BY_TIME, BY_HOUR, BY_WEEKDAY, BY_DAY, BY_MONTH = range(5, 10)

_DIGIT, _LETTER, _MARK, _SEPARATOR, _WIDE = 1, 2, 4, 8, 16
_CLASSES = np.full(256, _MARK, np.uint8)
_CLASSES[list(b"0123456789")], _CLASSES[128:], _CLASSES[0] = _DIGIT, _WIDE, 0
_CLASSES[list(b"_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ")] = _LETTER
_CLASSES[list(b"|;,[\x1f")] = _SEPARATOR
_POINT, _ZERO, _PLUS, _MINUS, _SPACE, _TAB, _QUOTE, _A, _E, _Z = b'.0+- \t"aez'
_ONES, _TOPS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)
# Rows that stay in the cache while their columns are taken one by one.
_TILE = 32
_LOWER = 0x20
_LARGEST = 1e300
_DAY = 86400


def _words(*texts: bytes) -> tuple[np.uint64, ...]:
    return tuple(np.uint64(int.from_bytes(text, "little")) for text in texts)


_NOTHING = _words(
    b"", b"na", b"n/a", b"#n/a", b"nan", b"null", b"none", b"\\n", b"?", b"<na>", b"nat"
)
_TRUE, _FALSE, _INFINITE, _MINUS_INFINITE = _words(b"true", b"false", b"inf", b"-inf")
_CAPITALISED = _words(b"True", b"False")


@inline
def _bits(number: Any) -> Any:
    return np.float64(number).view(np.uint64)


@inline
def _number(code: Any) -> Any:
    return np.uint64(code).view(np.float64)


@inline
def _float_code(number: Any) -> Any:
    """A fraction is rounded, so that it has one code as text, as a float and as a double."""
    if math.isnan(number):
        return MISSING
    if number == np.floor(number):
        return _bits(min(max(number, -_LARGEST), _LARGEST)) if number else np.uint64(0)
    if abs(number) < 16384:
        return _bits(np.float32(number))
    return (_bits(number) + np.uint64(1 << 15)) & ~np.uint64(0xFFFF)


@inline
def _integer_code(size: Any, negative: Any) -> Any:
    """Beyond 2^53 a double would merge ids, so its last 24 bits tell them apart instead."""
    code = _bits(np.float64(size))
    if size >> np.uint64(53):
        low = np.uint64(0xFFFFFF)
        code = code & ~low | (size + mix(size & ~low)) & low
    return code | np.uint64(1 << 63) if negative and size else code


@kernel
def encode_floats(numbers: Array, codes: Array) -> None:
    for i in range(len(codes)):
        codes[i] = _float_code(numbers[i])


@kernel
def encode_integers(bits: Array, signed: bool, codes: Array) -> None:
    for i in range(len(codes)):
        negative = signed and np.int64(bits[i]) < 0
        codes[i] = _integer_code(np.uint64(0) - bits[i] if negative else bits[i], negative)


@inline
def _is_digit(byte: Any) -> Any:
    return _CLASSES[byte] == _DIGIT


@inline
def _plain_number(text: Array, start: Any, stop: Any, with_point: Any) -> Any:
    """The code of a number as programs write it, or `TEXT`. 007 and 12e345 are ids."""
    negative = text[start] == _MINUS
    at = first = start + (negative or text[start] == _PLUS)
    size, digits, power, point = np.uint64(0), 0, 0, -1
    while at < stop and (_is_digit(text[at]) or (text[at] == _POINT and point < 0)):
        if text[at] == _POINT:
            point = at
        elif size < np.uint64(2**64 // 10) or (size == 2**64 // 10 and text[at] <= _ZERO + 5):
            size = size * np.uint64(10) + np.uint64(text[at] - _ZERO)
            digits, power = digits + 1, power - (point >= 0)
        elif point < 0:
            return TEXT
        at += 1
    is_padded = digits > 1 and text[first] == _ZERO and point != first + 1
    if not digits or is_padded or (point >= 0 and not with_point):
        return TEXT
    if at == stop and point < 0:
        return _integer_code(size, negative)
    if at + 1 < stop and text[at] | _LOWER == _E:
        sign, exponent = text[at + 1], 0
        is_signed = sign in (_PLUS, _MINUS)
        at += 1 + is_signed
        if not (is_signed or point >= 0) or not 0 < stop - at <= 3:
            return TEXT
        while at < stop and _is_digit(text[at]):
            exponent, at = 10 * exponent + text[at] - _ZERO, at + 1
        power += -exponent if sign == _MINUS else exponent
    if at < stop:
        return TEXT
    while power < 0 and size and not size % np.uint64(10):
        size, power = size // np.uint64(10), power + 1
    scale = 10.0 ** np.float64(min(abs(power), 308))
    number = size / scale if power < 0 else size * scale
    return _float_code(-number if negative else number)


@inline
def _short_word(text: Array, start: Any, stop: Any) -> Any:
    word = np.uint64(0)
    for byte in range(stop - start):
        word |= np.uint64(text[unsigned(start + byte)]) << np.uint64(8 * byte)
    return word


@inline
def _special_word(text: Array, start: Any, stop: Any) -> Any:
    """The code of null, true, inf and the like, in any case; or `TEXT`."""
    word = np.uint64(0)
    for byte in range(stop - start):
        letter = text[start + byte]
        lower = letter | _LOWER if _CLASSES[letter] == _LETTER else letter
        word |= np.uint64(lower) << np.uint64(8 * byte)
    if word in _NOTHING:
        return MISSING
    if word in (_TRUE, _FALSE):
        return _bits(1.0 if word == _TRUE else 0.0)
    if word in (_INFINITE, _MINUS_INFINITE):
        return _bits(_LARGEST if word == _INFINITE else -_LARGEST)
    return TEXT


@inline
def _is_as_printed(text: Array, start: Any, stop: Any) -> Any:
    """Whether a typed number would be printed so: 1.1 and 7.0, but not 1.10, +7, 7. or .5."""
    point = stop
    for at in range(start, stop):
        if text[at] | _LOWER == _E:
            return True
        if text[at] == _POINT:
            point = at
    if text[start] == _PLUS or point in (start + (text[start] == _MINUS), stop - 1):
        return False
    return point >= stop - 2 or text[stop - 1] != _ZERO


@kernel
def _encode_cell(text: Array, start: int, stop: int, numbers: int) -> tuple[Any, int]:
    while start < stop and text[start] in (_SPACE, _TAB):
        start += 1
    while start < stop and text[stop - 1] in (_SPACE, _TAB):
        stop -= 1
    code = _plain_number(text, start, stop, numbers != WITHOUT_POINT) if start < stop else MISSING
    if code == TEXT and stop - start <= 5:
        code = _special_word(text, start, stop)
    if numbers == VERBATIM and code != TEXT and start < stop:
        code = code if code != MISSING and _is_as_printed(text, start, stop) else TEXT
    if code != TEXT:
        return code, 0
    classes = letters = 0
    for at in range(start, stop):
        kind = _CLASSES[text[unsigned(at)]]
        classes, letters = classes | kind, letters + (kind == _LETTER)
    marks = IS_TEXT | MAY_BE_LIST * bool(classes & _SEPARATOR) | IS_WIDE * bool(classes & _WIDE)
    if classes & _DIGIT and classes > _DIGIT | _LETTER and letters <= 12 and stop - start <= 48:
        marks |= MAY_BE_VALUE
    key = np.uint64(stop - start)
    while start + 8 <= stop:
        key, start = mix(key ^ load_word(text, start)), start + 8
    if start < stop:
        key = mix(key ^ _short_word(text, start, stop))
    return key | TEXT, marks


@inline
def _eight_digits(word: Any) -> Any:
    """Sums pairs of digits, then fours, then all."""
    word = (word & np.uint64(0x0F0F0F0F0F0F0F0F)) * np.uint64(10 << 8 | 1) >> np.uint64(8)
    word = (word & np.uint64(0x00FF00FF00FF00FF)) * np.uint64(100 << 16 | 1) >> np.uint64(16)
    return (word & np.uint64(0x0000FFFF0000FFFF)) * np.uint64(10000 << 32 | 1) >> np.uint64(32)


@inline
def _between(word: Any, low: Any, high: Any) -> Any:
    """The top bit of each byte that is from `low` to `high`, if all eight are ASCII."""
    return word + _ONES * np.uint64(128 - low) & ~(word + _ONES * np.uint64(127 - high))


@inline
def _encode_word(word: Any, size: Any) -> tuple[Any, Any]:
    """Most cells are a few digits or letters, the first `size` bytes of a word. Those are coded
    without a branch, so that a loop can do several at once. Others get the mark `_UNREAD`."""
    half = np.uint64(32 - 4 * min(size, 8))  # a shift by all 64 bits is undefined
    last, tops = word << half << half, _TOPS << half << half
    word, digits = last >> half >> half, _between(last, _ZERO, _ZERO + 9) & ~last & tops
    letters = _between(last | _ONES * np.uint64(_LOWER), _A, _Z) & ~last & tops
    is_padded = (word & np.uint64(255) == _ZERO) & (size > 1)
    is_count = (digits == tops) & ~is_padded
    is_read = (tops == digits | letters) & (is_count | (size > 5)) & (size <= 8)
    count = select(size == 0, MISSING, _bits(np.int32(_eight_digits(last))))
    code = select(is_count, count, mix(np.uint64(size) ^ word) | TEXT)
    return code, select(is_read, select(is_count, 0, IS_TEXT), _UNREAD)


@inline
def _encode(text: Array, start: Any, stop: Any, numbers: Any) -> tuple[Any, Any]:
    if start + 8 <= len(text):
        code, mark = _encode_word(load_word(text, start), stop - start)
        if mark != _UNREAD:
            return code, mark
    return _encode_cell(text, start, stop, numbers)


@kernel
def encode_text(text: Array, offsets: Array, numbers: int, codes: Array, marks: Array) -> int:
    """Codes and marks a column's cells, and returns all their marks. `numbers` is `WITH_POINT` or
    one of its fellows."""
    found = 0
    for i in range(len(codes)):
        codes[i], mark = _encode(text, offsets[i], offsets[i + 1], numbers)
        marks[i] = mark
        found |= mark
    return found


@kernel
def _encode_words(text: Array, edges: Array, codes: Array, marks: Array) -> None:
    """`_encode_word` of the cells between `edges`."""
    count = len(edges) - 1
    if edges[count] + 9 > len(text):
        marks[:count] = _UNREAD
        return
    for i in range(count):
        codes[i] = load_word(text, np.int64(edges[i]) + 1)
    ends = edges[1:]
    for i in range(count):
        codes[i], marks[i] = _encode_word(codes[i], np.int64(ends[i]) - edges[i] - 1)


@kernel
def encode_block(
    text: Array, edges: Array, width: int, columns: Array, tile: Array, codes: Array, marks: Array
) -> None:
    """Codes a block that `text.plain_cells` has cut, and adds to the `marks` of whole columns.

    Each of `columns` is a line of `codes`, a place in a row of the text, and `numbers`. `tile`
    is scratch: two lines, each for the cells of some rows.
    """
    rows, size = codes.shape[1], tile.shape[1] // width
    for first in range(0, rows, size):
        count = min(size, rows - first)
        own = edges[first * width : (first + count) * width + 1]
        _encode_words(text, own, tile[0], tile[1])
        for column in range(len(columns)):
            line, place, found = unsigned(columns[column, 0]), columns[column, 1], np.int64(0)
            for row in range(count):
                codes[line, unsigned(first + row)] = tile[0, unsigned(row * width + place)]
                found |= np.int64(tile[1, unsigned(row * width + place)])
            for row in range(count if found & _UNREAD else 0):
                cell = unsigned(row * width + place)
                if tile[1, cell] == _UNREAD:
                    start, stop = np.int64(own[cell]) + 1, np.int64(own[row * width + place + 1])
                    quoted = text[unsigned(start)] == _QUOTE
                    code, mark = _encode(text, start + quoted, stop - quoted, columns[column, 2])
                    codes[line, unsigned(first + row)] = code
                    found |= mark
            marks[line] |= found & ~_UNREAD


@kernel
def pack_rows(
    headers: Array,
    codes: Array,
    pair_offsets: Array,
    pairs: Array,
    chosen: Array,
    starts: Array,
    words: Array,
) -> None:
    """Row `chosen[i]` goes to `starts[i]`. `codes` has a line for each column."""
    width = len(codes)
    for i in range(len(chosen)):
        row, at = unsigned(chosen[i]), starts[i]
        first, count = 2 * pair_offsets[row], 2 * (pair_offsets[chosen[i] + 1] - pair_offsets[row])
        words[at], words[at + 1] = HEADER + width + count, headers[row]
        for column in range(width):
            words[unsigned(at + HEADER + column)] = codes[column, row]
        for j in range(count):
            words[unsigned(at + HEADER + width + j)] = pairs[unsigned(first + j)]


@kernel
def find_rows(words: Array, starts: Array) -> None:
    at = np.int64(0)
    for i in range(len(starts)):
        prefetch(words, at + 8 * np.int64(words[at]))  # most logs' rows are of one length
        starts[i] = at
        at += np.int64(words[at])


@kernel
def hash_rows(words: Array, starts: Array, hashes: Array) -> None:
    """Without the pairs for words: those follow from the cells, and a row may lack them."""
    for i in range(len(starts)):
        length = np.int64(words[starts[i]])
        while length > HEADER + 2 and (words[starts[i] + length - 2] ^ WORDS) < np.uint64(2**32):
            length -= 2
        summed = draw(np.uint64(length), 0)
        for j in range(1, length):
            summed += draw(words[unsigned(starts[i] + j)], j)
        hashes[i] = mix(summed)


@inline
def _seconds(code: Any) -> Any:
    """Since 1970, or NaN. A number's size tells Excel's days from 20240131 and from Unix time."""
    number = _number(code)
    if math.isnan(number):
        is_time = MISSING < code < TEXT
        return np.float64(np.int64(code - TIME)) if is_time else np.nan
    if abs(number) < 1e6:
        return np.rint((number - 25569) * _DAY)
    if 1e7 <= number < 3e7:
        year, month, day = number // 10000, number // 100 % 100, number % 100
        # Years start in March here, so that a leap day comes last.
        year, month = year - (month < 3), (month + 9) % 12
        days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day
        return (days - 719469) * _DAY
    while abs(number) >= 1e11:
        number /= 1000
    return np.rint(number)


@kernel
def fill_seconds(codes: Array, seconds: Array) -> None:
    for i in range(len(codes)):
        seconds[i] = _seconds(codes[i])


@inline
def _part_of_time(seconds: Any, part: Any) -> Any:
    days = np.int64(seconds) // _DAY
    if part == BY_HOUR:
        return np.int64(seconds) % _DAY // 3600
    if part == BY_WEEKDAY:
        return days % 7
    # The Gregorian calendar repeats every 146,097 days; 719,468 lie before 1970, from a March 1.
    day = (days + 719468) % 146097
    year = (day - day // 1460 + day // 36524 - day // 146096) // 365
    day -= 365 * year + year // 4 - year // 100
    month = (5 * day + 2) // 153
    return month if part == BY_MONTH else day - (153 * month + 2) // 5


@inline
def _bin(edges: Array, first: Any, count: Any, number: Any) -> Any:
    """A binary search without branches. The last of the `count` edges is infinite."""
    at = first
    while count > 1:
        half = count >> 1
        at = select(edges[unsigned(at + half - 1)] <= number, at + half, at)
        count -= half
    return np.uint64(at - first)


@inline
def _time_feature(code: Any, how: Any, edges: Array, first: Any, bins: Any) -> Any:
    seconds = _seconds(code)
    if math.isnan(seconds):
        return code
    if how == BY_TIME:
        return _bin(edges, first, bins, seconds)
    return np.uint64(_part_of_time(seconds, how))


@inline
def _add_tags(
    words: Array, start: Any, width: Any, recipe: Array, salt: Any, keys: Array, first: Any
) -> Any:
    """A cell that is no list is one tag. Returns where the next key goes."""
    count, keys[first] = first, mix(salt ^ words[start + HEADER + recipe[0]])
    owner = np.uint64(recipe[0]) + (WORDS if recipe[1] == BY_WORD else np.uint64(0))
    for at in range(start + HEADER + width, start + np.int64(words[start]), 2):
        if words[at] == owner:
            keys[count] = mix(salt ^ words[at + 1])
            count += 1
    return max(count, first + 1)


@kernel
def table_features(
    words: Array,
    starts: Array,
    width: int,
    recipes: Array,
    salts: Array,
    edges: Array,
    offsets: Array,
    keys: Array,
) -> None:
    """A recipe is (column, how, first edge, edges), then another such for a cross or else -1, and
    gives one key. Those that are `BY_TAG` or `BY_WORD` come last, and give one for each tag or
    word."""
    single = len(recipes)
    while single and BY_TAG <= recipes[single - 1, 1] <= BY_WORD:
        single -= 1
    for low in range(0, len(starts), _TILE):
        high = min(low + _TILE, len(starts))
        for i in range(low, high):
            coming = starts[min(i + _TILE, len(starts) - 1)]
            for line in range(0, min(width + HEADER, 128) + 8, 8):
                prefetch(words, coming + line)
            count = offsets[i] + single
            for recipe in range(single, len(recipes)):
                count = _add_tags(
                    words, starts[i], width, recipes[recipe], salts[recipe], keys, count
                )
            offsets[i + 1] = count
        for recipe in range(single):
            for half in range(0, 4 if recipes[recipe, 4] < 0 else 8, 4):
                cell, how = HEADER + recipes[recipe, half], recipes[recipe, half + 1]
                first, bins = recipes[recipe, half + 2], recipes[recipe, half + 3]
                for i in range(low, high):
                    code = words[unsigned(starts[unsigned(i)] + cell)]
                    if how == BY_BIN:
                        found = _bin(edges, first, bins, _number(code))
                        code = select(math.isnan(_number(code)), code, found)
                    elif how >= BY_TIME:
                        code = _time_feature(code, how, edges, first, bins)
                    at = unsigned(offsets[unsigned(i)] + recipe)
                    salt = keys[at] if half else salts[recipe]
                    keys[at] = code if how == AS_KEY else mix(salt ^ code)


@kernel
def listed_features(
    words: Array, starts: Array, offsets: Array, keys: Array, values: Array
) -> None:
    count = 0
    for i in range(len(starts)):
        prefetch(words, starts[min(i + 4, len(starts) - 1)])
        for at in range(starts[i] + HEADER, starts[i] + np.int64(words[starts[i]]), 2):
            keys[unsigned(count)] = words[unsigned(at)]
            values[unsigned(count)] = _number(words[unsigned(at + 1)])
            count += 1
        offsets[i + 1] = count


# The keys of models in format 1.


@kernel
def hash_text(column: Any, text: Array, offsets: Array, keys: Array) -> None:
    """A key for each cell of a column: its length, then its bytes eight at a time."""
    for i in range(len(keys)):
        start, stop = offsets[i], offsets[i + 1]
        # pandas writes 7 as 7.0 in a file whose column has a gap.
        if stop - start > 2 and text[stop - 2] == _POINT and text[stop - 1] == _ZERO:
            stop -= 2
        key = draw(column, stop - start)
        while start + 8 <= stop:
            key, start = mix(key ^ load_word(text, start)), start + 8
        if start < stop:
            word = _short_word(text, start, stop)
            # pandas writes True where Parquet and most others have true.
            if start == offsets[i] and word in _CAPITALISED:
                word |= np.uint64(_LOWER)
            key = mix(key ^ word)
        keys[i] = key


@kernel
def hash_buckets(column: Any, bits: Array, keys: Array) -> None:
    """A key for each number, given as the bits of a float32. Its sign, its exponent and one bit
    more make two buckets for each doubling. Every NaN, which is an empty cell, is one bucket."""
    for i in range(len(keys)):
        size = bits[i] & 0x7FFFFFFF
        bucket = -1 if size > 0x7F800000 else (np.int64(bits[i]) >> 22) * (size != 0)
        keys[i] = mix(draw(column, bucket))
