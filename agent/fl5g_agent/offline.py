"""Detection on files, with the stream's model and incident stage and none of its state."""

import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import pyarrow as pa
from pyarrow import csv

from fl5g_agent.incidents.alert import Alert
from fl5g_agent.incidents.allow import Rule
from fl5g_agent.incidents.eve import to_eve
from fl5g_agent.incidents.stage import IncidentStage
from fl5g_agent.pipeline import VerdictStats
from fl5g_agent.settings import AgentSettings
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import ConfigError, Fl5gError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import read_flows
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model.model import DEFAULT_MODEL, Verdicts, load_live

log = logging.getLogger(__name__)


@dataclass
class Summary:
    verdicts: VerdictStats = field(default_factory=VerdictStats)
    rejected: int = 0
    relabelled: int = 0
    incidents: int = 0

    def tell(self) -> None:
        """Also after a failure or an interruption, if any flow was classified before it."""
        if counts := {name: count for name, count in self.verdicts.by_class().items() if count}:
            for line in self._lines(counts):
                log.info("%s", line)

    def _lines(self, counts: dict[str, int]) -> Iterator[str]:
        total = sum(counts.values())
        yield f"{total} flows classified, {self.rejected} rejected, {self.incidents} incidents"
        yield "verdicts: " + ", ".join(f"{name} {count}" for name, count in counts.items())
        if labelled := self.verdicts.labelled:
            yield f"{self.verdicts.agreed / labelled:.2%} of {labelled} labelled flows got their own class"
        if self.relabelled:
            yield f"{self.relabelled} flows of 5G-NIDD's mislabelled flood were relabelled as UDPFlood"


def detect_in_files(
    files: Sequence[str], settings: AgentSettings, rules: Sequence[Rule], verdicts_path: Path | None
) -> None:
    model = load_live(settings.model or DEFAULT_MODEL)
    stage = IncidentStage(settings.incidents)
    stage.allow(rules)
    summary = Summary()

    def report(alerts: Iterable[Alert]) -> None:
        for alert in alerts:
            summary.incidents += alert.phase == "open"
            sys.stdout.buffer.write(msgspec.json.encode(to_eve(alert, settings.host)) + b"\n")
            sys.stdout.buffer.flush()

    with ExitStack() as stack:
        _check_files(files, verdicts_path)
        stack.callback(summary.tell)
        table = verdicts_path and stack.enter_context(closing(_VerdictsFile(verdicts_path)))
        for name in files:
            origin = printable(f"file:{Path(name).name}") if name != "-" else "stdin"
            try:
                for flows, relabelled, rejected in batches(name, lambda: report(stage.tick(time.time()))):
                    summary.rejected += rejected
                    summary.relabelled += relabelled
                    if len(flows):
                        verdicts = model.classify(flows)
                        summary.verdicts.add(verdicts.classes, flows.label)
                        report(stage.observe(flows, verdicts, origin, model.info.version, time.time()))
                        if table:
                            table.write(verdicts)
            finally:
                report(stage.close_all(time.time()))


def _check_files(files: Sequence[str], output: Path | None) -> None:
    if output == Path("-"):
        raise ConfigError("--verdicts needs a file, as stdout carries the alerts")
    for name in files:
        found = os.fstat(0) if name == "-" else Path(name).stat()
        if output and output.is_file() and os.path.samestat(found, output.stat()):
            raise ConfigError(f"--verdicts would overwrite the input {printable(name)}")


class _VerdictsFile:
    """Opened at the first verdict, so that a refused input leaves an earlier result alone."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stack = ExitStack()
        self._writer: csv.CSVWriter | None = None

    def write(self, verdicts: Verdicts) -> None:
        columns = {"class": pa.array(CLASSES).take(verdicts.classes), "confidence": verdicts.confidence}
        batch = pa.record_batch(columns)
        if self._writer is None:
            file = self._stack.enter_context(self._path.open("wb"))
            options = csv.WriteOptions(quoting_style="none", quoting_header="none")
            self._writer = self._stack.enter_context(csv.CSVWriter(file, batch.schema, write_options=options))
        self._writer.write_batch(batch)

    def close(self) -> None:
        self._stack.close()


# MERGED fl5g_agent.batches:
# A file's flows in batches for `detect`: large ones from the disk, and prompt ones from a pipe.


BATCH_ROWS = 24_000  # enough that the incident stage's fixed cost hardly counts
BATCH_PARTS = 64
PARTS_AHEAD = 6
LULL_SECONDS = 1


class Batch(NamedTuple):
    flows: Flows  # with corrected labels
    relabelled: int
    rejected: int

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        flows, relabelled, rejected = zip(*parts, strict=True)
        return cls(Flows.concat(flows), sum(relabelled), sum(rejected))


def batches(name: str, in_a_lull: Callable[[], None]) -> Iterator[Batch]:
    """Parse on a second thread, which uses a second core and lets incidents close while a pipe is silent."""
    parts = (Batch(*reading.flows.corrected(), reading.rejected) for reading in read_flows(name))
    if name == "-" or not Path(name).is_file():
        return _read_ahead(parts, in_a_lull)
    if len(os.sched_getaffinity(0)) == 1:
        return _gathered(parts)  # two threads would only spoil each other's caches
    return _gathered(_read_ahead(parts, in_a_lull))


def _gathered(parts: Iterable[Batch]) -> Iterator[Batch]:
    """What was read before a fault in the file still comes through."""
    waiting: list[Batch] = []
    try:
        for part in parts:
            waiting.append(part)
            if len(waiting) >= BATCH_PARTS or sum(len(one.flows) for one in waiting) >= BATCH_ROWS:
                batch, waiting = Batch.concat(waiting), []
                yield batch
    except (Fl5gError, OSError):
        if waiting:
            yield Batch.concat(waiting)
        raise
    if waiting:
        yield Batch.concat(waiting)


def _read_ahead(source: Iterable[Batch], in_a_lull: Callable[[], None]) -> Iterator[Batch]:
    ahead: queue.Queue[Batch | Exception | None] = queue.Queue(PARTS_AHEAD)

    def read() -> None:
        try:
            for batch in source:
                ahead.put(batch)
            ahead.put(None)
        except Exception as error:  # noqa: BLE001  (raised again below)
            ahead.put(error)

    threading.Thread(target=read, name="reader", daemon=True).start()
    while True:
        try:
            item = ahead.get(timeout=LULL_SECONDS)
        except queue.Empty:
            in_a_lull()
            continue
        if item is None:
            return
        if isinstance(item, Exception):
            raise item
        yield item
