"""The one reader of flow files: plain, gzipped or zipped CSV, packet captures, and pipes."""

import gzip
import io
import logging
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, BinaryIO, cast

import pyarrow as pa

from fl5g_shared.capture import captures
from fl5g_shared.errors import InputError
from fl5g_shared.flows import Flows
from fl5g_shared.process.display import printable
from fl5g_shared.reading.decoding import Reading
from fl5g_shared.reading.text import MAX_LINE_BYTES, TextReader
from fl5g_shared.vocabulary import CLASSES

__all__ = ["Reading", "load_flows", "read_file", "read_flows", "read_stream"]

BLOCK_BYTES = 1 << 21  # more is no quicker to parse, and takes several times its size in memory

_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, NotImplementedError)

Extra = Mapping[str, pa.DataType] | None
log = logging.getLogger(__name__)


def load_flows(paths: Iterable[Path | str]) -> Flows:
    """All the flows in some files, with their labels as they stand there."""
    return Flows.concat(
        [reading.flows for path in paths for reading in read_flows(path) if len(reading.flows)]
    )


def read_flows(path: Path | str, extra: Extra = None) -> Iterator[Reading]:
    """Read a file, or standard input for `-`, in bounded memory. Bad rows are logged and counted."""
    piped = str(path) == "-"
    with open(0, "rb", closefd=False) if piped else Path(path).open("rb") as file:
        yield from read_file(file, "stdin" if piped else str(path), extra)


def read_file(file: io.BufferedReader, name: str, extra: Extra = None) -> Iterator[Reading]:
    flows, problem, name = 0, "", printable(name)
    try:
        for member, stream in _texts(file, name):
            for reading in read_stream(stream, member, extra):
                flows += len(reading.flows)
                if reading.faults and not problem:
                    line, fault = next(iter(reading.faults.items()))
                    problem = f"no row can be used; line {line}: {fault.cause}"
                yield reading
    except _DAMAGE as error:
        raise InputError(f"{name}: the archive is damaged or cut short: {error}") from error
    if not flows:
        raise InputError(f"{name}: {problem or 'it holds no flow records'}")


def read_stream(stream: IO[bytes], name: str, extra: Extra = None) -> Iterator[Reading]:
    """Read CSV text, giving each line as soon as it has arrived."""
    reader = TextReader(extra)
    unknown_labels = 0
    try:
        for block in _blocks(stream):
            too_long = f"it is longer than {MAX_LINE_BYTES} bytes"
            for reading in reader.feed(block) if block else [reader.skip_line(too_long)]:
                if reading.faults:
                    lines = (
                        f"{name}: line {line} skipped: {why.cause}" for line, why in reading.faults.items()
                    )
                    log.warning("%s", "\n".join(lines))
                unknown_labels += reading.unknown_labels
                yield reading
        reader.finish()
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    if unknown_labels:
        log.warning("%s: %d labels are ignored, being none of %s", name, unknown_labels, ", ".join(CLASSES))


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """Blocks of whole lines. An empty block stands for a line that was too long to keep."""
    rest, skipping = b"", False
    for chunk in _chunks(stream):
        if skipping:
            _, found, chunk = chunk.partition(b"\n")
            skipping = not found
        end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
        if end:
            yield b"".join([rest, memoryview(chunk)[:end]])
            rest = b""
        rest += chunk[end:]
        if len(rest) > MAX_LINE_BYTES:
            yield b""
            rest, skipping = b"", True
    if rest:
        yield rest


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """From a pipe, what has arrived. From a file, full blocks, and all that comes before any damage."""
    read = getattr(stream, "read1", stream.read)
    wanted = BLOCK_BYTES if stream.seekable() else 1
    pieces, size = [], 0
    try:
        while piece := read(BLOCK_BYTES - size):
            pieces.append(piece)
            if (size := size + len(piece)) >= wanted:
                chunk, pieces, size = b"".join(pieces), [], 0
                yield chunk
    except _DAMAGE:
        yield b"".join(pieces)
        raise
    yield b"".join(pieces)


def _texts(file: io.BufferedReader, name: str) -> Iterator[tuple[str, IO[bytes]]]:
    """The CSV texts in a file, each with a name for messages."""
    if file.peek(4).startswith(b"PK\3\4"):
        yield from _members(file, name)
        return
    text = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    if captures.is_capture(text.peek(128)):
        with captures.open_capture(cast(BinaryIO, text), name) as printed:
            yield name, printed
    else:
        yield name, cast(IO[bytes], text)


def _members(file: IO[bytes], name: str) -> Iterator[tuple[str, IO[bytes]]]:
    if not file.seekable():
        raise InputError(f"{name}: a zip archive must be a file; give its name")
    with zipfile.ZipFile(file) as archive:
        files = [one for one in archive.infolist() if not one.is_dir()]
        files = [one for one in files if not PurePosixPath(one.filename).name.startswith(".")]
        tables = [one for one in files if one.filename.lower().endswith((".csv", ".tsv"))]
        for member in tables or files:
            member_name = f"{name}:{printable(member.filename)}"
            if member.flag_bits & 1:
                raise InputError(f"{member_name} is encrypted; unpack it first")
            with archive.open(member) as text:
                yield member_name, text
