"""Detection on files, with the stream's model and incident stage and none of its state."""

import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import pyarrow as pa
from pyarrow import csv

from fl5g_agent.batches import batches
from fl5g_agent.incidents.alert import Alert
from fl5g_agent.incidents.allow import Rule
from fl5g_agent.incidents.eve import to_eve
from fl5g_agent.incidents.stage import IncidentStage
from fl5g_agent.settings import AgentSettings
from fl5g_agent.stream.tally import VerdictTally
from fl5g_shared.errors import ConfigError
from fl5g_shared.learning.model import SHIPPED, Verdicts, load_live
from fl5g_shared.process.display import printable
from fl5g_shared.vocabulary import CLASSES

log = logging.getLogger(__name__)


@dataclass
class Summary:
    verdicts: VerdictTally = field(default_factory=VerdictTally)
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
    model = load_live(settings.model or SHIPPED)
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
