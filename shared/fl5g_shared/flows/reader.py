"""The one reader of flow files: plain or compressed text, Parquet, Feather, packet captures, and pipes."""

import io
import logging
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING

import pyarrow as pa

from fl5g_shared.capture import argus_files, nfdump, ra
from fl5g_shared.cli.command import GTPU_PORTS
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import InputError
from fl5g_shared.flows.archives import DAMAGE, Unpacked, zip_members
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.decoding import ParsedBatch, refuse_scaled
from fl5g_shared.flows.label_map import SHIPPED, LabelMap, UnknownLabels, with_classes
from fl5g_shared.flows.memory import InMemory, Input
from fl5g_shared.flows.notice import FormatNotice
from fl5g_shared.flows.one_way import paired
from fl5g_shared.flows.text_stream import TextStream

if TYPE_CHECKING:
    from fl5g_shared.meter.packets import Frames

BLOCK_BYTES = 1 << 21  # more is no quicker to parse, and takes several times its size in memory
# A small archive can unpack to any amount of text, so that text must hold flows.
MAX_SURPLUS_BYTES, BYTES_PER_FLOW = 3 << 20, 8 << 10
BYTES_PER_BAD_ROW = 16  # beyond its own, since even the shortest takes time to report
BYTES_PER_OTHER_RECORD = 32 << 10  # a quiet network's EVE log is mostly statistics, which are long
MAX_KINDS_NAMED = 8

_TABLES = {b"PAR1": "Parquet", b"ARROW1\0\0": "Feather"}
_PCAP_MAGICS = {0xA1B2C3D4, 0xA1B23C4D, 0xA1B2CD34, 0x0A0D0D0A}  # micro- and nanoseconds, patched, pcapng
_UNREAD = {b"\x28\xb5\x2f\xfd": "Zstandard", b"\x04\x22\x4d\x18": "LZ4", b"7z\xbc\xaf": "7-Zip"}

Extra = Mapping[str, pa.DataType] | None
log = logging.getLogger(__name__)


@dataclass
class Skipped:
    """Counts of bad rows and of labels without a class, over several files."""

    rows: int = 0
    labels: UnknownLabels = field(default_factory=UnknownLabels)


def load_flows(paths: Iterable[Path | str]) -> Flows:
    """All the flows in some files, with their labels as they stand there."""
    return Flows.concat([parsed.flows for path in paths for parsed in read_flows(path) if len(parsed.flows)])


def usable_batches(
    batches: Iterable[ParsedBatch], name: str, skipped: Skipped | None
) -> Iterator[ParsedBatch]:
    """For training and scoring: refuse a file in which most rows are bad."""
    good = bad = 0
    for parsed in batches:
        good += len(parsed.flows)
        bad += parsed.rejected
        if skipped:
            skipped.labels.add(parsed.label_text)
        if len(parsed.flows):
            yield parsed
    if bad > good:
        raise InputError(f"{name}: {bad} of its {good + bad} rows cannot be used, for the causes given above")
    if skipped:
        skipped.rows += bad


def read_flows(path: Input, extra: Extra = None, labels: LabelMap | None = SHIPPED) -> Iterator[ParsedBatch]:
    """Read a file, or standard input for `-`, in bounded memory. Bad rows are logged and counted."""
    if isinstance(path, InMemory):
        batches = not_empty(_reported(path.batches(extra), path.name, "row"), path.name, "row")
        yield from with_classes(batches, path.name, labels)
        return
    with open_file(path) as file:
        name = "stdin" if str(path) == "-" else str(path)
        yield from with_classes(read_file(file, name, extra), name, labels)


def open_file(path: Path | str) -> io.BufferedReader:
    return open(0, "rb", closefd=False) if str(path) == "-" else Path(path).open("rb")


def read_file(
    file: io.BufferedReader,
    name: str,
    extra: Extra = None,
    gtpu_ports: Sequence[int] = GTPU_PORTS,
    details: bool = False,
) -> Iterator[ParsedBatch]:
    name = printable(name)
    with named_failures(name):
        if form := _table_form(file.peek(8)):
            yield from not_empty(_read_table(file, form, name, extra), name, "row")
        elif file.peek(4).startswith(b"PK\3\4"):
            yield from not_empty(_read_zip(file, name, extra), name)
        else:
            yield from not_empty(_read_content(file, name, extra, gtpu_ports, details), name)


@contextmanager
def named_failures(name: str) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise InputError(f"{name}: the archive is damaged or cut short: {printable(str(error))}") from error
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}") from error


def not_empty(batches: Iterable[ParsedBatch], name: str, unit: str = "line") -> Iterator[ParsedBatch]:
    flows, problem, others = 0, "", Counter[str]()
    for parsed in batches:
        flows += len(parsed.flows)
        if not flows and len(others) < MAX_KINDS_NAMED:
            others.update(parsed.passed_over)
        if parsed.errors and not problem:
            place, row_error = next(iter(parsed.errors.items()))
            problem = f"no row can be used; {unit} {place}: {row_error.cause}"
        yield parsed
    if not flows and others:
        kinds = ", ".join(printable(kind[:20]) for kind, _ in others.most_common(MAX_KINDS_NAMED))
        problem = problem or (
            f"it holds no flow records, only {kinds}. Give Zeek's conn.log, "
            "or have `flow` among the types of Suricata's eve-log"
        )
    if not flows:
        raise InputError(f"{name}: {problem or 'it holds no flow records'}")


def unpacked(file: io.BufferedReader) -> io.BufferedReader:
    content = Unpacked.of(file)
    return io.BufferedReader(content) if content else file


def is_pcap(head: bytes) -> bool:
    return not _PCAP_MAGICS.isdisjoint({int.from_bytes(head[:4], "big"), int.from_bytes(head[:4], "little")})


def named_frames(capture: io.BufferedReader, name: str, live: bool = False) -> Iterator["Frames"]:
    """Every failure is an InputError that names the file."""
    from fl5g_shared.meter.files import read_frames

    with named_failures(name):
        try:
            yield from read_frames(capture, live)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error


def read_stream(stream: IO[bytes], name: str, extra: Extra = None) -> Iterator[ParsedBatch]:
    """Read text, giving each line as soon as it has arrived."""
    return _reported(read_text(stream, extra), name, "line")


def _table_form(head: bytes) -> str | None:
    return next((form for magic, form in _TABLES.items() if head.startswith(magic)), None)


def _read_table(file: io.BufferedReader, form: str, name: str, extra: Extra) -> Iterator[ParsedBatch]:
    from fl5g_shared.flows.columnar import read_table

    return _reported(read_table(file, form, extra), name, "row")


def _read_zip(file: io.BufferedReader, name: str, extra: Extra) -> Iterator[ParsedBatch]:
    for member, text in zip_members(file, name):
        if isinstance(text, zipfile.ZipExtFile) and nfdump.is_nfdump(text.peek(4)):
            yield from _read_nfdump(text, member, extra)
        else:
            yield from _reported(read_text(text, extra, packed=True), member, "line")


def _read_nfdump(records: IO[bytes], name: str, extra: Extra) -> Iterator[ParsedBatch]:
    with nfdump.printed(records, name) as text:
        yield from _reported(read_text(text, extra), name, "line")


def _read_content(
    file: io.BufferedReader, name: str, extra: Extra, gtpu_ports: Sequence[int], details: bool
) -> Iterator[ParsedBatch]:
    """Text, packets or Argus's records, any of which may be compressed."""
    content = unpacked(file)
    try:
        head = content.peek(128)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    for magic, form in (_UNREAD | _TABLES).items():
        if head.startswith(magic):
            what = f"a compressed {form} file" if magic in _TABLES else f"compressed with {form}"
            raise InputError(f"{name}: it is {what}; unpack it first")
    if is_pcap(head):
        from fl5g_shared.meter.recording import metered

        if extra:
            raise InputError(f"{name}: a packet capture has no column {next(iter(extra))}")
        live = content is file and not file.seekable()
        frames = named_frames(content, name, live)
        yield from metered(frames, name, gtpu_ports, live, details)
    elif ra.is_argus(head):
        with argus_files.printed(content, name) as text:
            yield from _reported(read_text(text, extra), name, "line")
    elif nfdump.is_nfdump(head):
        yield from _read_nfdump(content, name, extra)
    else:
        batches = read_text(content, extra, packed=content is not file)
        yield from _reported(batches, name, "line", piped=not file.seekable())


def read_text(stream: IO[bytes], extra: Extra, packed: bool = False) -> Iterator[ParsedBatch]:
    """Row for row: nothing is paired or logged."""
    text, surplus = TextStream(extra), 0

    def count(size: int) -> None:
        nonlocal surplus
        if packed and (surplus := max(surplus, 0) + size) > MAX_SURPLUS_BYTES:
            raise InputError(f"it unpacks to over {MAX_SURPLUS_BYTES >> 20} MiB with hardly a flow record")

    for chunk in _chunks(stream):
        count(len(chunk))
        for parsed in text.feed(chunk):
            count(BYTES_PER_BAD_ROW * parsed.rejected - BYTES_PER_FLOW * len(parsed.flows))
            count(-BYTES_PER_OTHER_RECORD * sum(parsed.passed_over.values()))
            yield parsed
    yield from text.finish()


def _reported(
    batches: Iterable[ParsedBatch], name: str, unit: str, piped: bool = False
) -> Iterator[ParsedBatch]:
    """Pair one-way records, log what is skipped, and name the file in any refusal."""
    checked, notice = False, FormatNotice()
    try:
        for parsed in paired(batches, piped):
            if not checked and len(parsed.flows):
                refuse_scaled(parsed.flows)
                checked = True
            if news := notice.news(parsed):
                log.warning("%s: %s", name, news)
            if parsed.errors:
                lines = (f"{name}: {unit} {at} skipped: {why.cause}" for at, why in parsed.errors.items())
                log.warning("%s", "\n".join(lines))
            yield parsed
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """From a pipe, what has arrived. From a file, full blocks, and all that comes before any damage."""
    read = getattr(stream, "read1", stream.read)
    wanted = BLOCK_BYTES if stream.seekable() or isinstance(getattr(stream, "raw", None), Unpacked) else 1
    pieces, size = [], 0
    try:
        while piece := read(BLOCK_BYTES - size):
            pieces.append(piece)
            if (size := size + len(piece)) >= wanted:
                chunk, pieces, size = b"".join(pieces), [], 0
                yield chunk
    except DAMAGE:
        yield b"".join(pieces)
        raise
    yield b"".join(pieces)
