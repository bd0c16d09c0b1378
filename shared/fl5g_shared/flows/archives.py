"""Compressed files and zip archives, unpacked a piece at a time."""

import bz2
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import IO, Any

from fl5g_shared.cli.display import printable
from fl5g_shared.errors import InputError

MAX_XZ_MEMORY = 128 << 20  # `xz -9` needs 65 MiB
DAMAGE = (EOFError, zlib.error, zipfile.BadZipFile, NotImplementedError)

_PIECE_BYTES = 1 << 16
_BZIP2_MAGICS = tuple(b"BZh%d" % level for level in range(1, 10))


class Unpacked(io.RawIOBase):
    """The content of a gzip, bzip2 or xz file.

    `lzma.open` takes no memory limit, and like `bz2.open` it ends in silence at a damaged later stream.
    """

    def __init__(self, file: io.BufferedReader, start: Callable[[], Any]) -> None:
        self._file = file
        self._pieces = self._unpack(start)
        self._rest = memoryview(b"")

    @classmethod
    def of(cls, file: io.BufferedReader) -> "Unpacked | None":
        head = file.peek(6)
        if head.startswith(b"\x1f\x8b"):
            return cls(file, _Gzip)
        if head.startswith(_BZIP2_MAGICS):
            return cls(file, bz2.BZ2Decompressor)
        return cls(file, _xz) if head.startswith(b"\xfd7zXZ\0") else None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(self._pieces, b""))
        piece, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(piece)] = piece
        return len(piece)

    def _unpack(self, start: Callable[[], Any]) -> Iterator[bytes]:
        packed = b""
        while packed := packed or self._file.read1(_PIECE_BYTES):
            if not (packed := packed.lstrip(b"\0")):  # padding between streams
                continue
            stream = start()
            while not stream.eof:
                if stream.needs_input and not (packed := packed or self._file.read1(_PIECE_BYTES)):
                    raise EOFError("it ends in the middle of a stream")
                try:
                    piece, packed = stream.decompress(packed, _PIECE_BYTES), b""
                except (OSError, lzma.LZMAError) as error:
                    if "limit" in str(error):
                        raise InputError(
                            f"its xz dictionary needs over {MAX_XZ_MEMORY >> 20} MiB; unpack it first"
                        ) from error
                    raise EOFError(error) from error
                if piece:
                    yield piece
            packed = stream.unused_data


def zip_members(file: IO[bytes], name: str) -> Iterator[tuple[str, IO[bytes]]]:
    """The texts in a zip archive, each with a name for messages."""
    if not file.seekable():
        raise InputError(f"{name}: a zip archive must be a file; give its name")
    try:
        with zipfile.ZipFile(file) as archive:
            files = [one for one in archive.infolist() if not one.filename.endswith("/")]
            files = [one for one in files if not PurePosixPath(one.filename).name.startswith(".")]
            tables = [one for one in files if one.filename.lower().endswith((".csv", ".tsv"))] or files
            for member in tables:
                _check_method(member)
            for member in tables:
                with archive.open(member) as text:
                    yield f"{name}:{printable(member.filename)}", text
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except (ValueError, OverflowError, OSError) as error:
        raise zipfile.BadZipFile("its list of members cannot be read") from error


def _check_method(member: zipfile.ZipInfo) -> None:
    """zipfile puts no bound on what one read of a bzip2 or LZMA member expands to."""
    name = printable(member.filename)
    if member.flag_bits & 1:
        raise InputError(f"{name} is encrypted; unpack it first")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        methods = {9: "Deflate64", zipfile.ZIP_BZIP2: "bzip2", zipfile.ZIP_LZMA: "LZMA", 93: "Zstandard"}
        method = methods.get(member.compress_type, f"method {member.compress_type}")
        raise InputError(f"{name} is compressed with {method}; unpack it first, or zip it with deflate")


class _Gzip:
    """zlib under the interface that bz2 and lzma share."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(16 + zlib.MAX_WBITS)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        piece = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        self.needs_input = len(piece) < max_length
        return piece


def _xz() -> lzma.LZMADecompressor:
    return lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=MAX_XZ_MEMORY)
