"""nfcapd's binary files as CSV text, through nfdump."""

import io
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from fl5g_shared.capture.relay import PIPE_BYTES, locate
from fl5g_shared.errors import Fl5gError, InputError
from fl5g_shared.service import children

MAX_COPY_BYTES = 4 << 30
# Unlike `-o csv`, this has milliseconds and no time zone, and is the same in every release.
FORMAT = "fmt:%tsr,%td,%pr,%sa,%sp,%da,%dp,%flg,%ipkt,%ibyt,%opkt,%obyt"
HEADER = "ts,td,pr,sa,sp,da,dp,flg,ipkt,ibyt,opkt,obyt"
EXPORTER = "ra"  # a further column, with `exporters`


def is_nfdump(head: bytes) -> bool:
    return head[:4] in (b"\x0c\xa5\1\0", b"\x0c\xa5\2\0")


@contextmanager
def printed(records: IO[bytes], name: str, exporters: bool = False) -> Iterator[IO[bytes]]:
    """Give text, to be read to its end. Damage is raised on leaving, after the flows that came before it."""
    with ExitStack() as stack:
        try:
            command = [
                locate("nfdump"),
                "-r",
                "/dev/stdin",
                "-q",
                "-N",
                "-6",
                "-o",
                FORMAT + ",%ra" * exporters,
            ]
            on_disk = isinstance(getattr(records, "raw", None), io.FileIO) and records.seekable()
            file = records if on_disk else _copied(records, stack.enter_context(tempfile.TemporaryFile()))
        except Fl5gError as error:
            raise InputError(f"{name}: {error}") from error
        complaints = stack.enter_context(tempfile.TemporaryFile())
        pipes = {"stdin": file, "stdout": subprocess.PIPE, "stderr": complaints}
        child = stack.enter_context(children.spawn(command, None, pipesize=PIPE_BYTES, **pipes))
        stack.callback(child.kill)
        assert child.stdout
        yield io.BufferedReader(_Text(child.stdout, HEADER + f",{EXPORTER}" * exporters))
        code = child.wait()
        said = os.pread(complaints.fileno(), 200, 0).decode(errors="replace").splitlines()
        if code or said:  # nfdump exits with 0 after damage
            cause = said[0] if said else f"it ended with status {code}"
            raise InputError(f"{name}: nfdump cannot read all of it: {cause!r}")


def _copied(records: IO[bytes], copy: IO[bytes]) -> IO[bytes]:
    """nfdump reads no pipe."""
    while block := records.read(PIPE_BYTES):
        copy.write(block)
        if copy.tell() > MAX_COPY_BYTES:
            raise InputError(f"it is over {MAX_COPY_BYTES >> 30} GiB; give it unpacked, and by its name")
    copy.flush()
    return copy


class _Text(io.RawIOBase):
    """nfdump's lines under a header, in full blocks, and without the spaces that line them up."""

    def __init__(self, lines: IO[bytes], header: str) -> None:
        self._lines, self._header = lines, f"{header}\n".encode()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        text, self._header = self._header, b""
        while not text and (block := self._lines.read(len(buffer))):
            text = block.translate(None, b" ")
        buffer[: len(text)] = text
        return len(text)
