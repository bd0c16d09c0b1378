"""A stream piped through ra, in which a new run of the program can take over from the last."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import chain
from typing import IO, Generic, Self, TypeVar, cast

from fl5g_shared.errors import ConfigError, Fl5gError
from fl5g_shared.service import children
from fl5g_shared.service.children import in_background

PIPE_BYTES = 1 << 18

_PACKAGES = {"ra": "argus-client", "nfdump": "nfdump", "nfcapd": "nfdump"}

Block = TypeVar("Block")


class Relay(ABC, Generic[Block]):
    """Works in the background until the blocks end. Then `output` ends, and `done` holds any failure.

    Whoever reads `output` closes it. Leaving the `with` block kills the program.
    """

    def __init__(self, program: str, arguments: list[str], blocks: Generator[Block, None, None]) -> None:
        self._program, self._command = program, [locate(program), *arguments]
        reading, self._writing = os.pipe()
        fcntl.fcntl(reading, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        self.output = os.fdopen(reading, "rb")
        self._child: subprocess.Popen[bytes] | None = None
        self._abandoned = False
        self.done = in_background(lambda: self._relay(blocks))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._abandoned = True
        if self._child:
            self._child.kill()

    @abstractmethod
    def _feed(self, child: subprocess.Popen[bytes], blocks: Iterator[Block]) -> None:
        """Give one run of the program its share of the blocks."""

    def _relay(self, blocks: Generator[Block, None, None]) -> None:
        with os.fdopen(self._writing, "wb"), closing(blocks):
            for first in blocks:
                self._run(chain([first], blocks))

    def _run(self, blocks: Iterator[Block]) -> None:
        with tempfile.TemporaryFile() as complaints:
            pipes = {"stdin": subprocess.PIPE, "stdout": self._writing, "stderr": complaints}
            self._child = child = children.spawn(self._command, None, pipesize=PIPE_BYTES, **pipes)
            if self._abandoned:
                child.kill()
            try:
                self._feed(child, blocks)
            finally:
                with suppress(BrokenPipeError):
                    cast(IO[bytes], child.stdin).close()
                code = child.wait()
                said = os.pread(complaints.fileno(), 500, 0).decode(errors="replace").split()
                if code or "ArgusError:" in said:  # after some fatal errors, Argus exits with 0
                    how = f"was killed by signal {-code}" if code < 0 else f"failed with status {code}"
                    raise Fl5gError(" ".join([self._program, how, *said]))

    def _write(self, child: subprocess.Popen[bytes], data: bytes) -> None:
        pipe = cast(IO[bytes], child.stdin)
        try:
            pipe.write(data)
            pipe.flush()
        except BrokenPipeError:
            raise Fl5gError(f"{self._program} ended before its input did") from None


def locate(program: str) -> str:
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin")
    if path is None:
        raise ConfigError(f"{program} is not installed: apt install {_PACKAGES[program]}")
    return path
