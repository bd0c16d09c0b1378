"""Quoted cells that hold line breaks, and quotes that are never closed."""

import csv
import re

import numpy as np

MAX_RECORD_LINES = 100


def join_records(block: bytes, delimiter: str, width: int) -> tuple[bytes, bytes]:
    """Put each record on one line, with empty lines after it so that the later ones keep their numbers.

    A record that is still open at the end is returned apart.
    """
    if not _splits_a_pair(block):
        return block, b""
    lines, mark = block.splitlines(), delimiter.encode()
    odd = [place for place, line in enumerate(lines) if line.count(b'"') % 2]
    done = 0
    for first, last in zip(odd, [*odd[1:], len(lines)], strict=False):
        if first < done or last - first >= MAX_RECORD_LINES:
            continue
        record = lines[first : last + 1]
        if sum(line.count(mark) >= width - 1 for line in record) > 1:
            continue  # these are rows in their own right, after a stray quote
        if last == len(lines):
            if sum(map(len, record)) <= csv.field_size_limit():
                return b"\n".join([*lines[:first], b""]), b"\n".join([*record, b""])
        elif _width(joined := b" ".join(record), delimiter) == width:
            lines[first : last + 1] = [joined, *[b""] * (last - first)]
            done = last + 1
    return b"\n".join([*lines, b""]), b""


def without_strays(block: bytes, delimiter: str) -> bytes:
    """Take out each quote that opens a cell and is not closed on its line."""
    inside, other = rb'(?:[^"]++|"")*+', rb"[^%b]*+" % (mark := re.escape(delimiter).encode())
    cell = rb'(?:"%b"|(?!"))%b%b' % (inside, other, mark)
    unclosed = re.compile(rb'((?:%b)*+)"(%b)' % (cell, inside))
    lines = block.splitlines()
    for place, line in enumerate(lines):
        if b'"' in line and (found := unclosed.fullmatch(line)):
            lines[place] = found[1] + found[2].replace(b'"', b"")
    return b"\n".join([*lines, b""])


def _splits_a_pair(block: bytes) -> bool:
    codes = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero((codes == ord("\n")) | (codes == ord("\r")))
    return bool((np.flatnonzero(codes == ord('"')).searchsorted(ends) % 2).any())


def _width(line: bytes, delimiter: str) -> int | None:
    try:
        return len(next(csv.reader([line.decode("latin-1")], delimiter=delimiter, strict=True)))
    except csv.Error:
        return None
