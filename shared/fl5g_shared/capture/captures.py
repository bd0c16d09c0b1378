"""Capture files (pcap, pcapng and Argus's own) as the CSV text that ra prints, through pipes alone."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO, cast

from fl5g_shared.capture import argus, libpcap, ra
from fl5g_shared.capture.gtpu import Stripper
from fl5g_shared.errors import Fl5gError, InputError

_PCAP_MAGICS = (0xA1B2C3D4, 0xA1B23C4D, 0xA1B2CD34, 0x0A0D0D0A)  # micro- and nanoseconds, patched, pcapng


def is_capture(head: bytes) -> bool:
    magics = {int.from_bytes(head[:4], "big"), int.from_bytes(head[:4], "little")}
    return ra.is_argus(head) or not magics.isdisjoint(_PCAP_MAGICS)


@contextmanager
def open_capture(capture: BinaryIO, name: str) -> Iterator[BinaryIO]:
    """Give text, to be read to its end. Damage is raised on leaving, after the flows that came before it."""
    try:
        with ExitStack() as running:
            printer, meter = _start(cast(io.BufferedReader, capture), running)
            rows = _CountedRows(running.enter_context(printer.output))
            if anything := printer.output.peek(1):
                yield io.BufferedReader(rows)
            printer.done.result()
            if meter:
                meter.done.result()
            if not anything:
                raise InputError("it holds no flow records")
            if rows.flows < printer.flow_records:
                raise InputError(f"it is damaged: ra could read {rows.flows} of {printer.flow_records} flows")
    except Fl5gError as error:
        raise InputError(f"{name}: {error}") from error


def _start(capture: io.BufferedReader, running: ExitStack) -> tuple[ra.Printer, argus.Meter | None]:
    if ra.is_argus(capture.peek(16)):
        return running.enter_context(ra.Printer(capture)), None
    stripper = Stripper()
    frames = (packets.as_ethernet(stripper.strip(packets)) for packets in libpcap.read_packets(capture))
    meter = running.enter_context(argus.Meter(frames))
    printer = running.enter_context(ra.Printer(meter.output))
    printer.done.add_done_callback(lambda _: meter.output.close())
    return printer, meter


class _CountedRows(io.RawIOBase):
    """ra's text, with a count of its flows, because ra skips what it cannot read without a word."""

    def __init__(self, text: io.BufferedReader) -> None:
        self.flows = 0
        self._text = text

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        text = self._text.read1(len(buffer))
        buffer[: len(text)] = text
        self.flows += text.count(b"\n") - text.count(b",man,") - text.count(b"StartTime")
        return len(text)
