"""Turning packets into flow records, with Argus."""

import mmap
import os
import subprocess
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from fl5g_shared.capture.packets import PCAP_HEADER
from fl5g_shared.capture.relay import Relay, locate
from fl5g_shared.net import queued_bytes

__all__ = ["Meter", "locate", "try_out"]

STATUS_INTERVAL = 5  # seconds of a flow in one record; models are trained on the same
MEMORY_MB = 1024
BACKLOG_BYTES = 1 << 15


class Meter(Relay[bytes]):
    """From Ethernet pcap records to Argus records, in bounded memory and losing nothing to a slow reader.

    Argus makes its output non-blocking, then discards records once 100,000 wait, and whatever waits at its
    exit. We share that end of the pipe and make it block again. Records would then pile up inside Argus, so
    packets are held back while the pipe is backed up.

    Argus also keeps 1.7 kB for every flow of the last minute, which a spoofed flood makes gigabytes. At
    `memory_mb` it reports the flows that it holds, and a new Argus takes over.
    """

    def __init__(self, packets: Generator[bytes, None, None], memory_mb: int = MEMORY_MB) -> None:
        self._max_pages = (memory_mb << 20) // mmap.PAGESIZE
        super().__init__("argus", ["-X", "-S", str(STATUS_INTERVAL), "-r", "-", "-w", "-"], packets)

    def _run(self, blocks: Iterator[bytes]) -> None:
        self._wait_while(lambda: self._backed_up() and not self._abandoned)  # its first write cannot block
        super()._run(blocks)

    def _feed(self, child: subprocess.Popen[bytes], blocks: Iterator[bytes]) -> None:
        self._wait_while(lambda: os.get_blocking(self._writing) and child.poll() is None)
        os.set_blocking(self._writing, True)
        self._write(child, PCAP_HEADER)
        for packets in blocks:
            self._wait_while(lambda: self._backed_up() and child.poll() is None)
            self._write(child, packets)
            if int(Path(f"/proc/{child.pid}/statm").read_text().split()[1]) > self._max_pages:
                return

    def _backed_up(self) -> bool:
        return queued_bytes(self._writing) > BACKLOG_BYTES

    @staticmethod
    def _wait_while(condition: Callable[[], bool]) -> None:
        while condition():
            time.sleep(0.002)


def try_out() -> None:
    """Raise unless Argus starts and ends cleanly, which on some distributions it does not."""
    with Meter(no_packets for no_packets in [b""]) as meter, meter.output:
        meter.output.read()
        meter.done.result()
