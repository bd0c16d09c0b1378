"""Printing a stream of Argus records as CSV, with Argus's client ra."""

import fcntl
import io
import os
import struct
from collections.abc import Iterator
from itertools import chain

from fl5g_shared import argus
from fl5g_shared.background import in_background
from fl5g_shared.errors import InputError

# Only the columns that fl5g reads: ra's time goes with their number.
FIELDS = (
    "stime,saddr,sport,daddr,dport,dur,proto,sttl,dttl,cause,spkts,dpkts,sbytes,dbytes,state,swin,dwin,"
    "synack,ackdat"
)
# Another -n would turn DNS look-ups on.
ARGUMENTS = ["-X", "-n", "-u", "-c", ",", "-M", "man", "-r", "-", "-s", FIELDS]
RECORDS_PER_RUN = 50_000

_length_in_words = struct.Struct(">2xH").unpack_from


def is_argus(head: bytes) -> bool:
    """A stream starts with a management record, whose cookie differs a little between versions."""
    return len(head) >= 12 and head[0] >> 4 == 8 and (head[8], head[11]) == (0xE5, 0xCB)


class Printer:
    """Prints into `text`, which its reader closes, until the records end. `done` then holds any failure.

    ra keeps every address that it has printed in a table of 4,096 chains, so a spoofed flood makes it ever
    larger and slower. A new ra therefore takes over, between two records, after every RECORDS_PER_RUN.
    """

    def __init__(self, records: io.BufferedIOBase) -> None:
        argus.locate("ra")
        reading, self._writing = os.pipe()
        fcntl.fcntl(reading, fcntl.F_SETPIPE_SZ, argus.PIPE_BYTES)
        self.text = os.fdopen(reading, "rb")
        self._ra: argus.Program | None = None
        self.done = in_background(lambda: self._print(_whole_records(records)))

    def kill(self) -> None:
        if self._ra:
            self._ra.child.kill()

    def _print(self, blocks: Iterator[tuple[bytes, int]]) -> None:
        with os.fdopen(self._writing, "wb") as output:
            opening = b""  # the stream's first record, which each ra needs
            for first in blocks:
                with argus.running("ra", ARGUMENTS, output) as self._ra:
                    self._ra.write(opening)
                    opening = opening or first[0][: 4 * _length_in_words(first[0])[0]]
                    _one_run(self._ra, chain([first], blocks))


def _one_run(ra: argus.Program, blocks: Iterator[tuple[bytes, int]]) -> None:
    printed = 0
    try:
        for block, count in blocks:
            ra.write(block)
            printed += count
            if printed >= RECORDS_PER_RUN:
                break
    finally:
        ra.finish()


def _whole_records(stream: io.BufferedIOBase) -> Iterator[tuple[bytes, int]]:
    """Blocks of records, with how many each holds. ra itself stops at damage, and reports success."""
    block, total, size = b"", 0, 1
    while size and (more := stream.read1(argus.PIPE_BYTES)):
        block += more
        end, count, available = 0, 0, len(block)
        while end + 4 <= available and 0 < (size := 4 * _length_in_words(block, end)[0]) <= available - end:
            end += size
            count += 1
        if count:
            yield block[:end], count
        block = block[end:]
        total += count
    if block:
        raise InputError(f"the Argus records are damaged or cut short after the first {total}")
