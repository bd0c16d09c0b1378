"""Printing a stream of Argus records as CSV, with Argus's client ra."""

import io
import struct
import subprocess
from collections.abc import Generator, Iterator

from fl5g_shared.capture.relay import PIPE_BYTES, Relay
from fl5g_shared.errors import InputError

# Only the columns that fl5g reads: ra's time goes with their number.
FIELDS = (
    "stime,saddr,sport,daddr,dport,dur,proto,sttl,dttl,cause,spkts,dpkts,sbytes,dbytes,state,swin,dwin,"
    "synack,ackdat"
)
# Another -n would turn DNS look-ups on.
ARGUMENTS = ["-X", "-n", "-u", "-c", ",", "-M", "man", "-r", "-", "-s", FIELDS]
RECORDS_PER_RUN = 50_000
FLOW_RECORD, MANAGEMENT_RECORD = 1, 8

_kind_and_words = struct.Struct(">BxH").unpack_from


def is_argus(head: bytes) -> bool:
    """A stream starts with a management record, whose cookie differs a little between versions."""
    return len(head) >= 12 and head[0] >> 4 == MANAGEMENT_RECORD and (head[8], head[11]) == (0xE5, 0xCB)


class Printer(Relay[tuple[bytes, int]]):
    """From Argus records to CSV text.

    ra keeps every address that it has printed in a table of 4,096 chains, so a spoofed flood makes it ever
    larger and slower. A new ra therefore takes over, between two records, after every RECORDS_PER_RUN.
    """

    def __init__(self, records: io.BufferedIOBase) -> None:
        self.flow_records = 0
        self._opening = b""  # the stream's first record, which each ra needs
        super().__init__("ra", ARGUMENTS, _whole_records(records))

    def _feed(self, child: subprocess.Popen[bytes], blocks: Iterator[tuple[bytes, int]]) -> None:
        self._write(child, self._opening)
        printed = 0
        for block, count in blocks:
            self._opening = self._opening or block[: 4 * _kind_and_words(block)[1]]
            self._write(child, block)
            printed += count
            self.flow_records += count
            if printed >= RECORDS_PER_RUN:
                return


def _whole_records(stream: io.BufferedIOBase) -> Generator[tuple[bytes, int], None, None]:
    """Blocks of records, with how many flows each holds. ra itself stops at damage, and reports success."""
    block, total, words = b"", 0, 1
    while words and (more := stream.read1(PIPE_BYTES)):
        block += more
        end, flows, size = 0, 0, len(block)
        while end + 4 <= size:
            kind, words = _kind_and_words(block, end)
            if not 0 < 4 * words <= size - end:
                break
            end += 4 * words
            flows += kind >> 4 == FLOW_RECORD
        if end:
            yield block[:end], flows
        block = block[end:]
        total += flows
    if block:
        raise InputError(f"the Argus records are damaged or cut short after {total} flows")
