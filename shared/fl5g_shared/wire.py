"""Messages from a sender of flows to an agent, and where the agent listens."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import pyarrow as pa

from fl5g_shared.errors import InputError
from fl5g_shared.flows.arrow import read_ipc
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.decoding import ParsedBatch, decode_with_tunnels, refuse_scaled
from fl5g_shared.flows.one_way import paired
from fl5g_shared.flows.text import MAX_LINE_BYTES, begins_table, has_more_lines, next_line
from fl5g_shared.flows.text_stream import reader_for
from fl5g_shared.net import socket_path
from fl5g_shared.sessions.events import Event

FORMAT = 1
MAX_MESSAGE_BYTES = 16 << 20
MAX_MESSAGE_ROWS = 1 << 18
MAX_METADATA_BYTES = 4096
PIECE_BYTES = 1 << 20  # of CSV parsed at once, which takes several times as much memory

_ARROW_STREAM = b"\xff\xff\xff\xff"
_MIN_CHECKED_ROWS = 16  # fewer are not checked for having been scaled
_LINE_END = re.compile(b"\n")

Frame = bytes | memoryview
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]


class Metadata(msgspec.Struct, frozen=True):
    """A message's optional second frame, in JSON.

    A `sender` is one run of one program, and numbers its messages from 0. A sensor's `health` may come with
    an empty first frame, as a heartbeat. Flows marked `early` are provisional, and will come again.
    `sessions` come with `health`, so that an agent that knows nothing of them sees a heartbeat.
    """

    origin: Annotated[str, msgspec.Meta(min_length=1, max_length=300)]
    sender: Annotated[str, msgspec.Meta(max_length=64)] = ""
    number: Count | None = None
    health: dict[str, Count | float | bool | str | None] | None = None
    format: int = FORMAT
    early: bool = False
    sessions: tuple[Event, ...] = ()


_METADATA = msgspec.json.Decoder(Metadata)


def encode(flows: Flows | None, metadata: Metadata) -> list[Any]:
    """The frames of one message."""
    return [b"" if flows is None else to_ipc(flows.to_arrow()), msgspec.json.encode(metadata)]


def to_ipc(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def decode_metadata(frame: bytes) -> Metadata:
    if len(frame) > MAX_METADATA_BYTES:
        raise InputError(f"the second frame is longer than {MAX_METADATA_BYTES} bytes")
    try:
        metadata = _METADATA.decode(frame)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InputError(f"the second frame is not valid metadata: {error}") from error
    if metadata.format > FORMAT:
        raise InputError(f"the metadata frame has format {metadata.format}; upgrade this agent")
    return metadata


def decode_body(frame: Frame) -> Iterator[ParsedBatch]:
    """Read a first frame, which is an Arrow IPC stream or CSV text."""
    checked = False
    for parsed in paired(_parse(frame)):
        if not checked and len(parsed.flows) >= _MIN_CHECKED_ROWS:
            refuse_scaled(parsed.flows)
            checked = True
        yield parsed


def _parse(frame: Frame) -> Iterator[ParsedBatch]:
    if _is_arrow(frame):
        yield decode_with_tunnels(read_ipc(frame, MAX_MESSAGE_BYTES, MAX_MESSAGE_ROWS))
    elif has_more_lines(frame, MAX_MESSAGE_ROWS + 1):
        raise InputError(f"it has more than {MAX_MESSAGE_ROWS} rows")
    else:
        reader, _ = reader_for(frame)
        start = 0
        while start < len(frame):
            end = next_line(frame, start + PIECE_BYTES)
            if end - start <= PIECE_BYTES + MAX_LINE_BYTES:
                yield from reader.feed(bytes(frame[start:end]))
            else:
                piece = bytes(frame[start : start + PIECE_BYTES])
                yield from reader.feed(piece[: max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1])
                yield from reader.skip_long_line()
            start = end
        yield from reader.finish()


def header_line(frame: Frame) -> bytes:
    """A CSV frame's first line with its line end. It is empty for an Arrow stream."""
    found = None if _is_arrow(frame) else _LINE_END.search(frame, 0, MAX_LINE_BYTES)
    return bytes(frame[: found.end()]) if found else b""


def decode_together(frames: Sequence[Frame], header: bytes) -> list[ParsedBatch] | None:
    """Read frames that share a header line as one, if they hold nothing but good rows."""
    first, *others = (memoryview(frame)[: len(frame) - (frame[-1:] == b"\n")] for frame in frames)
    if begins_table(header):
        with suppress(InputError):
            batches = list(decode_body(b"\n".join([first, *(one[len(header) :] for one in others)])))
            if not any(parsed.errors for parsed in batches):
                return batches
    return None


def _is_arrow(frame: Frame) -> bool:
    return frame[: len(_ARROW_STREAM)] == _ARROW_STREAM


def flows_endpoint(state_dir: Path) -> str:
    return f"ipc://{state_dir / 'flows.sock'}"


def publish_endpoint(state_dir: Path) -> str:
    return f"ipc://{state_dir / 'publish.sock'}"


def reachable(endpoint: str) -> str:
    """The form of an endpoint to bind or connect to: a Unix path may be too long as it stands."""
    if endpoint.startswith("ipc://"):
        return f"ipc://{socket_path(Path(endpoint.removeprefix('ipc://')))}"
    return endpoint
