"""The files given to a command, as streams of flows: one for each flow file, and one for each recording."""

import io
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fl5g_shared.cli.command import GTPU_PORTS
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import InputError
from fl5g_shared.flows import reader
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.label_map import SHIPPED, LabelMap, with_classes
from fl5g_shared.flows.memory import InMemory, Input

if TYPE_CHECKING:
    from fl5g_shared.meter.packets import Frames


class Source(NamedTuple):
    name: str  # the path as given, or "stdin"; for a recording, that of its earliest file
    piped: bool
    batches: Iterator[ParsedBatch]


class Sources:
    """Read each source to its end before taking the next. The captures come where the first of them stands.

    A pipe can be read only once, so it is always a source of its own.
    """

    def __init__(
        self,
        files: Sequence[Input],
        gtpu_ports: Sequence[int] = GTPU_PORTS,
        details: bool = False,
        labels: LabelMap | None = SHIPPED,
    ) -> None:
        """With `details`, flows from packets carry `Flows.details`."""
        self._files = [file if isinstance(file, InMemory) else str(file) for file in files]
        self._gtpu_ports, self._details, self._labels = gtpu_ports, details, labels
        self._open: set[io.BufferedReader] = set()
        self._finished_bytes = 0

    def __iter__(self) -> Iterator[Source]:
        captures = [file for file in self._files if isinstance(file, str) and is_capture_file(file)]
        metered, later = set(captures), False
        for file in self._files:
            if isinstance(file, InMemory):
                yield Source(file.name, False, reader.read_flows(file, labels=self._labels))
            elif file not in metered:
                yield Source(_name(file), not is_file(file), self._flows(file))
            elif not later:
                later = True
                yield from self._recordings(captures)

    def bytes_read(self) -> int:
        """Of the files that have a size."""
        return self._finished_bytes + sum(map(_position, self._open))

    def _flows(self, file: str) -> Iterator[ParsedBatch]:
        with self._opened(file) as opened:
            batches = reader.read_file(opened, _name(file), None, self._gtpu_ports, self._details)
            yield from with_classes(batches, _name(file), self._labels)

    def _recordings(self, files: Sequence[str]) -> Iterator[Source]:
        from fl5g_shared.meter.merging import Capture, recordings
        from fl5g_shared.meter.recording import metered

        for name, frames in recordings([Capture(file, partial(self._frames, file)) for file in files]):
            batches = metered(frames, printable(name), self._gtpu_ports, details=self._details)
            yield Source(name, False, reader.not_empty(batches, printable(name)))

    def _frames(self, file: str) -> Generator["Frames", None, None]:
        with self._opened(file) as opened:
            yield from reader.named_frames(reader.unpacked(opened), printable(file))

    @contextmanager
    def _opened(self, file: str) -> Iterator[io.BufferedReader]:
        with reader.open_file(file) as opened:
            self._open.add(opened)
            try:
                yield opened
                self._finished_bytes += _position(opened)
            finally:
                self._open.remove(opened)


def is_file(file: str) -> bool:
    """Whether it can be read more than once."""
    return file != "-" and Path(file).is_file()


def is_capture_file(file: str) -> bool:
    if not is_file(file):
        return False
    try:
        with reader.open_file(file) as opened, reader.named_failures(file):
            return reader.is_pcap(reader.unpacked(opened).peek(4))
    except (InputError, OSError):
        return False  # it is refused in its turn, with the cause


def _position(file: io.BufferedReader) -> int:
    return os.lseek(file.fileno(), 0, os.SEEK_CUR) if file.seekable() else 0


def _name(file: str) -> str:
    return "stdin" if file == "-" else file
