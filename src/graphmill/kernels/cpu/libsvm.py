"""Parses lines of features, whose label may be left out.

    libSVM, libFM   label [qid:n] index:value ... [# comment]
    libffm          label field:index:value ...
    Vowpal Wabbit   label [importance] [tag]|namespace[:scale] name[:value] ... |namespace ...

The text must end in a newline, which is what stops every scan.
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import unsigned
from graphmill.kernels.cpu.random import draw

_NEWLINE, _HASH, _COLON, _PLUS, _MINUS, _POINT, _ZERO = b"\n#:+-.0"
_E, _Q, _I, _D, _SPACE, _TAB, _BAR, _QUOTE = b"eqid \t|'"
_LOWER = 0x20
_TENTH = np.uint64(2**64 // 10)
_LARGEST = float(np.finfo(np.float32).max)


@inline
def _digit(text: Array, at: Any) -> Any:
    """0 to 9, or -1."""
    value = np.int64(text[unsigned(at)]) - _ZERO
    return value if 0 <= value <= 9 else -1


@inline
def _is_blank(byte: Any) -> Any:
    return (byte == _SPACE) | (byte == _TAB)


@inline
def _ends_word(byte: Any) -> Any:
    return _is_blank(byte) | (byte == _NEWLINE) | (byte == _HASH)


@inline
def _index(text: Array, at: Any) -> tuple[Any, Any]:
    """The integer at `at`, and its end. Digits that would overflow 64 bits are left unread."""
    value = np.uint64(0)
    while True:
        digit = _digit(text, at)
        if digit < 0 or value > _TENTH or (value == _TENTH and digit > 5):
            break
        value = value * np.uint64(10) + unsigned(digit)
        at += 1
    return value, at


@kernel
def _number(text: Array, at: int) -> tuple[float, int]:
    """The decimal number at `at`, or NaN; and where it ends."""
    sign = -1.0 if text[at] == _MINUS else 1.0
    at += text[at] == _MINUS or text[at] == _PLUS
    value, digits, power, past_point = 0.0, 0, 0, False
    while _digit(text, at) >= 0 or (text[at] == _POINT and not past_point):
        digit = _digit(text, at)
        if digit < 0:
            past_point = True
        elif value < 1e18:
            value, digits, power = value * 10 + digit, digits + 1, power - past_point
        else:
            power += not past_point
        at += 1
    if text[at] | _LOWER == _E:
        direction = -1 if text[at + 1] == _MINUS else 1
        start = at + 1 + (text[at + 1] == _MINUS or text[at + 1] == _PLUS)
        exponent, at = _index(text, start)
        power += direction * int(min(np.float64(exponent), 1e9))
        digits *= at > start
    if power and value:
        value *= 10.0 ** np.float64(power)
    return sign * value if digits and value <= _LARGEST else np.nan, at


@kernel
def parse(
    text: Array,
    labels: Array,
    lines: Array,
    ends: Array,
    keys: Array,
    values: Array,
    faults: Array,
    has_fields: bool,
) -> tuple[int, int]:
    """Returns the counts of rows and of faults.

    A row has a label (NaN if it starts with a feature), a line number from 0 and the end of its
    features. A fault is a line's number and the start of its first unreadable word.
    """
    at = line = rows = features = faulty = 0
    while at < len(text):
        label, words, first, fault = np.nan, 0, features, -1
        while fault < 0:
            while _is_blank(text[unsigned(at)]):
                at += 1
            if _ends_word(text[unsigned(at)]):
                break
            start, words = at, words + 1
            is_query = text[at] == _Q and text[at + 1] == _I and text[at + 2] == _D
            key, at = _index(text, at + 3 * is_query)
            if at > start and text[unsigned(at)] == _COLON:
                if has_fields and not is_query:
                    index, end = _index(text, at + 1)
                    if end == at + 1 or text[end] != _COLON:
                        fault = start
                        break
                    key, at = draw(draw(0, key), index), end
                value, at = _number(text, at + 1)
                keys[features], values[features] = key, value
                features += not is_query and value != 0
            elif words == 1:
                label, at = _number(text, start)
                value = label
            else:
                value = np.nan
            fault = start if np.isnan(value) or not _ends_word(text[unsigned(at)]) else -1
        if fault >= 0:
            faults[faulty, 0], faults[faulty, 1] = line, fault
            faulty, features = faulty + 1, first
        elif words:
            labels[rows], lines[rows], ends[rows] = label, line, features
            rows += 1
        while text[unsigned(at)] != _NEWLINE:
            at += 1
        at, line = at + 1, line + 1
    return rows, faulty


@inline
def _ends_vw_word(byte: Any) -> Any:
    return _is_blank(byte) | (byte == _NEWLINE) | (byte == _BAR)


@kernel
def _vw_label(text: Array, at: int) -> tuple[float, float, int, int]:
    """Reads up to the first bar. Returns the label, the importance, where it stopped, and a fault's
    start or -1."""
    label, weight, numbers, first = np.nan, 1.0, 0, at
    while text[at] != _BAR:
        if text[at] == _NEWLINE:
            return label, weight, at, first
        start = at
        while not _ends_vw_word(text[at]):
            at += 1
        if at == start:
            at += 1
        elif text[start] != _QUOTE and text[at] != _BAR:  # else it is a tag
            value, end = _number(text, start)
            if end != at or np.isnan(value) or numbers > 1 or (numbers == 1 and value < 0):
                return label, weight, at, start
            label, weight = (label, value) if numbers else (value, weight)
            numbers += 1
    return label, weight, at, -1


@kernel
def parse_vw(
    text: Array,
    labels: Array,
    lines: Array,
    ends: Array,
    keys: Array,
    values: Array,
    faults: Array,
    weights: Array,
) -> tuple[int, int]:
    """As `parse`. A key is a hash of the namespace and the name; a blank comes before each."""
    at = line = rows = features = faulty = 0
    while at < len(text):
        while _is_blank(text[at]):
            at += 1
        if text[at] != _NEWLINE and text[at] != _HASH:
            label, weights[rows], at, fault = _vw_label(text, at)
            first, space, scale = features, np.uint64(0), 1.0
            while fault < 0 and text[unsigned(at)] != _NEWLINE:
                is_space = text[unsigned(at)] == _BAR
                start = at = at + 1
                key, value = np.uint64(0) if is_space else space, 1.0
                while not _ends_vw_word(text[unsigned(at)]) and text[unsigned(at)] != _COLON:
                    key, at = draw(key, text[unsigned(at)]), at + 1
                is_named = at > start
                if text[unsigned(at)] == _COLON:
                    value, at = _number(text, at + 1)
                    value = value if is_named and _ends_vw_word(text[at]) else np.nan
                value *= 1.0 if is_space else scale
                if not abs(value) <= _LARGEST:
                    fault = start
                elif is_space:
                    space, scale = draw(key, _BAR), value
                elif is_named and value != 0:
                    keys[features], values[features] = key, value
                    features += 1
            if fault >= 0:
                faults[faulty, 0], faults[faulty, 1] = line, fault
                faulty, features = faulty + 1, first
            else:
                labels[rows], lines[rows], ends[rows] = label, line, features
                rows += 1
        while text[unsigned(at)] != _NEWLINE:
            at += 1
        at, line = at + 1, line + 1
    return rows, faulty
