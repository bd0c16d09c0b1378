"""nfcapd on a loopback port of its own, and the files that it has finished."""

import ipaddress
import re
import socket
import struct
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from fl5g_shared.capture.relay import locate
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import Fl5gError
from fl5g_shared.service import children

ROTATION_SECONDS = 2  # the shortest that it takes
START_SECONDS = 10
BUFFER_BYTES = 8 << 20
HOST = "127.0.0.1"

_IP_PKTINFO = 8
_FIRST_SENDER = ipaddress.IPv4Address("127.1.0.1")
_TOTALS = re.compile(rb"Sequence Errors: (\d+), Bad Packets: (\d+)")


class Nfcapd:
    """One run. Leaving the `with` block has it finish its last file."""

    def __init__(self, folder: Path, sampling_rate: int) -> None:
        self.sequence_errors = self.bad_packets = 0
        self._last_line = b""
        with socket.socket(type=socket.SOCK_DGRAM) as trial:
            trial.bind((HOST, 0))
            self._address = trial.getsockname()
        options = {"-w": folder, "-t": ROTATION_SECONDS, "-b": HOST, "-p": self._address[1]}
        options |= {"-C": "none", "-B": BUFFER_BYTES, "-s": sampling_rate}
        command = [locate("nfcapd"), *(str(word) for option in options.items() for word in option)]
        # Its files are named by the time, and must not go back an hour in autumn.
        self._child = children.spawn(command, {"TZ": "UTC"}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        self._logging = children.in_background(self._read_log)
        self._socket = socket.socket(type=socket.SOCK_DGRAM)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + ROTATION_SECONDS
        while (row := self._socket_row()) and int(row[4][-8:], 16) and time.monotonic() < deadline:
            time.sleep(0.01)  # it has datagrams still to read
        children.stop(self._child, ROTATION_SECONDS + 1)
        self._logging.result()
        self._socket.close()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self._socket_row():
            self.check()
            if time.monotonic() > deadline:
                raise Fl5gError(f"nfcapd did not listen within {START_SECONDS} s")
            time.sleep(0.01)

    def check(self) -> None:
        if (code := self._child.poll()) is not None:
            self._logging.result()
            said = printable(self._last_line.decode(errors="replace").strip())
            raise Fl5gError(f"nfcapd was killed by signal {-code}" if code < 0 else f"nfcapd ended: {said}")

    def send(self, datagram: bytes, exporter: int) -> None:
        """Each exporter's number has a source address, by which nfcapd keeps their templates apart."""
        source = struct.pack("!4xI4x", int(_FIRST_SENDER) + exporter)
        self._socket.sendmsg([datagram], [(socket.IPPROTO_IP, _IP_PKTINFO, source)], 0, self._address)

    def dropped(self) -> int:
        """Datagrams for which its socket had no room."""
        return int(row[-1]) if (row := self._socket_row()) else 0

    def _socket_row(self) -> list[str] | None:
        own = f"{struct.unpack('=I', socket.inet_aton(HOST))[0]:08X}:{self._address[1]:04X}"
        with suppress(OSError):  # it has ended
            rows = map(str.split, Path(f"/proc/{self._child.pid}/net/udp").read_text().splitlines())
            return next((row for row in rows if row[1] == own), None)
        return None

    def _read_log(self) -> None:
        assert self._child.stdout
        with self._child.stdout as lines:
            for line in lines:
                if totals := _TOTALS.search(line):
                    self.sequence_errors += int(totals[1])
                    self.bad_packets += int(totals[2])
                self._last_line = line[:200] if line.strip() else self._last_line


def finished_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("nfcapd.[0-9]*"))


def folder_bytes(folder: Path) -> int:
    size = 0
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # it was renamed, or has been read
            size += path.stat().st_size
    return size
