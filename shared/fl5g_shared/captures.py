"""Capture files (pcap, pcapng and Argus's own) as the CSV text that ra prints, through pipes alone."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, cast

from fl5g_shared import argus, libpcap, ra
from fl5g_shared.background import in_background
from fl5g_shared.errors import Fl5gError, InputError
from fl5g_shared.gtpu import Stripper

_PCAP_MAGICS = (0xA1B2C3D4, 0xA1B23C4D, 0xA1B2CD34, 0x0A0D0D0A)  # micro- and nanoseconds, patched, pcapng


def is_capture(head: bytes) -> bool:
    magics = {int.from_bytes(head[:4], "big"), int.from_bytes(head[:4], "little")}
    return ra.is_argus(head) or not magics.isdisjoint(_PCAP_MAGICS)


@contextmanager
def open_capture(capture: BinaryIO, name: str) -> Iterator[BinaryIO]:
    """Give text, to be read to its end. Damage is raised on leaving, after the flows that came before it."""
    stream = cast(io.BufferedReader, capture)
    try:
        with (_printed if ra.is_argus(stream.peek(16)) else _metered)(stream) as text:
            yield text
    except Fl5gError as error:
        raise InputError(f"{name}: {error}") from error


@contextmanager
def _printed(records: io.BufferedReader) -> Iterator[BinaryIO]:
    printer = ra.Printer(records)
    try:
        with printer.text:
            yield printer.text
        printer.done.result()
    finally:
        printer.kill()


@contextmanager
def _metered(capture: io.BufferedReader) -> Iterator[BinaryIO]:
    with argus.metering() as meter:
        fed = in_background(lambda: _feed(capture, meter))
        with _printed(meter.records) as text:
            yield text
        fed.result()
        meter.program.finish()


def _feed(capture: io.BufferedReader, meter: argus.Argus) -> None:
    stripper = Stripper()
    try:
        for packets in libpcap.read_packets(capture):
            meter.feed(packets.as_ethernet(stripper.strip(packets)))
    finally:
        meter.program.close_input()
