"""Running Argus, which turns packets into flow records."""

import fcntl
import io
import os
import select
import shutil
import subprocess
import tempfile
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, cast

from fl5g_shared import supervision
from fl5g_shared.errors import ConfigError, Fl5gError
from fl5g_shared.packets import PCAP_HEADER

STATUS_INTERVAL = 5  # seconds of a flow in one record; models are trained on the same
PIPE_BYTES = 1 << 18
BACKLOG_BYTES = 1 << 15
START_SECONDS = 30

_PACKAGES = {"argus": "argus-server", "ra": "argus-client"}


@dataclass(frozen=True)
class Program:
    """A running argus or ra."""

    name: str
    child: subprocess.Popen[bytes]
    complaints: IO[bytes]

    def write(self, data: bytes) -> None:
        pipe = cast(IO[bytes], self.child.stdin)
        try:
            pipe.write(data)
            pipe.flush()
        except BrokenPipeError:
            self.finish()
            raise Fl5gError(f"{self.name} ended before its input did") from None

    def close_input(self) -> None:
        with suppress(BrokenPipeError):
            cast(IO[bytes], self.child.stdin).close()

    def finish(self) -> None:
        """Let it work through what it was given, and raise if it fails."""
        self.close_input()
        if code := self.child.wait():
            said = os.pread(self.complaints.fileno(), 500, 0).decode(errors="replace").split()
            how = f"was killed by signal {-code}" if code < 0 else f"failed with status {code}"
            raise Fl5gError(" ".join([self.name, how, *said]))


@dataclass(frozen=True)
class Argus:
    """Argus, fed Ethernet pcap records, with an output that loses nothing to a slow reader.

    Argus makes its output non-blocking, then discards records once 100,000 wait, and whatever waits at its
    exit. We share that end of the pipe and make it block again. Records would then pile up inside Argus, so
    `feed` holds packets back while the pipe is backed up.
    """

    program: Program
    records: io.BufferedReader

    def feed(self, packets: bytes) -> None:
        while queued_bytes(self.records.fileno()) > BACKLOG_BYTES and self.program.child.poll() is None:
            time.sleep(0.002)
        self.program.write(packets)


@contextmanager
def metering() -> Iterator[Argus]:
    reading, writing = os.pipe()
    with (
        os.fdopen(reading, "rb") as records,
        os.fdopen(writing, "wb") as shared,
        running("argus", ["-X", "-S", str(STATUS_INTERVAL), "-r", "-", "-w", "-"], shared) as program,
    ):
        deadline = time.monotonic() + START_SECONDS
        while not select.select([records], [], [], 0.1)[0]:  # its first record comes once it has set the mode
            if program.child.poll() is not None:
                program.finish()
            if time.monotonic() > deadline:
                raise Fl5gError(f"argus did not start within {START_SECONDS} s")
        os.set_blocking(writing, True)
        shared.close()
        program.write(PCAP_HEADER)
        yield Argus(program, records)


def locate(name: str) -> str:
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if path is None:
        raise ConfigError(f"{name} is not installed: apt install {_PACKAGES[name]}")
    return path


@contextmanager
def running(name: str, arguments: list[str], output: IO[bytes]) -> Iterator[Program]:
    command = [locate(name), *arguments]
    with tempfile.TemporaryFile() as complaints:
        child = supervision.spawn(
            command, stdin=subprocess.PIPE, stdout=output, stderr=complaints, pipesize=PIPE_BYTES
        )
        program = Program(name, child, complaints)
        try:
            yield program
        finally:
            supervision.stop(child, grace=0)
            program.close_input()


def queued_bytes(descriptor: int, request: int = termios.FIONREAD) -> int:
    """What waits to be read from a pipe or, with TIOCOUTQ, to be taken by a socket's peer."""
    return memoryview(fcntl.ioctl(descriptor, request, bytes(4))).cast("i")[0]
