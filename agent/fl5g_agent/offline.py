"""`detect`: the pipeline on files, with alerts on stdout and nothing stored."""

import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
from pyarrow import csv

from fl5g_agent.detection.engine import Engine
from fl5g_agent.detection.rules import RuleSet
from fl5g_agent.pipeline import Pipeline
from fl5g_agent.settings import AgentSettings
from fl5g_shared.cli.command import GTPU_PORTS
from fl5g_shared.cli.display import Status, printable
from fl5g_shared.errors import ConfigError
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.label_map import LabelMap
from fl5g_shared.flows.schema import CLASSES, NO_VERDICT
from fl5g_shared.flows.sources import Source, Sources
from fl5g_shared.model.model import DEFAULT_MODEL, Model, Verdicts, load_live
from fl5g_shared.rules.allow import Rule
from fl5g_shared.rules.layers import Layer

BATCHES_AHEAD = 6
IDLE_SECONDS = 1

log = logging.getLogger(__name__)


class Detector:
    """What the command and `fl5g.detect` share."""

    def __init__(
        self,
        settings: AgentSettings,
        model: Model,
        allowed: Sequence[Rule],
        send_verdicts: Callable[[Verdicts], None],
        send_alert: Callable[[bytes], None],
    ) -> None:
        self.pipeline = Pipeline(settings, model, lambda verdicts, *_: send_verdicts(verdicts), send_alert)
        self.pipeline.engine.allow(allowed)
        self.rejected = 0

    def run(self, source: Source, origin: str) -> None:
        """Read a source to its end, and close its incidents."""
        pipeline = self.pipeline
        try:
            for batch in batches(source, pipeline.flush, pipeline.tick):
                self.rejected += batch.rejected
                pipeline.follow(batch.sessions)
                if source.piped:
                    pipeline.subscribers.reread()
                if len(batch.flows):
                    pipeline.process(batch.flows, origin, time.time())
        finally:
            pipeline.close(time.time())


def detect_in_files(
    files: Sequence[str],
    settings: AgentSettings,
    rules: Sequence[Rule],
    verdicts_path: Path | None,
    gtpu_ports: Sequence[int] = GTPU_PORTS,
    label_map: Path | None = None,
) -> None:
    _check_files([*files, *([str(label_map)] if label_map else [])], verdicts_path)
    labels = LabelMap.load(label_map)
    with ExitStack() as stack:
        verdicts, model = _VerdictsFile(verdicts_path, stack), load_live(settings.model or DEFAULT_MODEL)
        detector = Detector(settings, model, rules, verdicts.write, _print_alert)
        stack.callback(
            lambda: _log_summary(detector.pipeline.status(), detector.rejected)
        )  # after a failure too
        for source in Sources(files, gtpu_ports, labels=labels):
            stdin = source.piped and source.name == "stdin"
            detector.run(source, "stdin" if stdin else file_origin(source))


def file_origin(source: Source) -> str:
    return printable(f"file:{Path(source.name).name}")


def verdict_columns(verdicts: Verdicts) -> pa.RecordBatch:
    """Both are null where there is no verdict."""
    none = verdicts.classes == NO_VERDICT
    names = pa.array(CLASSES).take(pa.array(verdicts.classes, mask=none))
    return pa.record_batch({"class": names, "confidence": pa.array(verdicts.confidence, mask=none)})


def engine_after(
    files: Sequence[str],
    settings: AgentSettings,
    gtpu_ports: Sequence[int],
    only: str | None = None,
    central: Sequence[Layer] = (),
) -> Engine:
    """The engine after these files, with its incidents left open. `only` names a rule to use alone."""
    _check_files(files, None)
    model, engine = load_live(settings.model or DEFAULT_MODEL), Engine(settings.incidents)
    engine.rules = RuleSet(settings.incidents, only, central)
    engine.decisions.model = None if only or settings.incidents.rules_only else model.host
    for source in Sources(files, gtpu_ports):
        for batch in source.batches:
            if len(flows := batch.flows):
                engine.observe(flows, model.classify(flows), source.name, model.info.version, time.time())
    return engine


def batches(
    source: Source, flush: Callable[[float], object], tick: Callable[[float], object]
) -> Iterator[ParsedBatch]:
    """Parse on a second thread, which uses a second core and lets incidents close while a pipe is silent."""
    if not source.piped and len(os.sched_getaffinity(0)) == 1:
        yield from source.batches  # two threads would only compete for one core's cache
        return
    with _read_ahead(source.batches) as ahead:
        while True:
            if source.piped and ahead.empty():
                flush(time.time())
            try:
                item = ahead.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                tick(time.time())
                continue
            if item is None:
                return
            if isinstance(item, Exception):
                raise item
            yield item


@contextmanager
def _read_ahead(source: Iterable[ParsedBatch]) -> Iterator[queue.Queue[ParsedBatch | Exception | None]]:
    ahead: queue.Queue[ParsedBatch | Exception | None] = queue.Queue(BATCHES_AHEAD)
    abandoned = threading.Event()

    def read() -> None:
        try:
            for batch in source:
                if abandoned.is_set():
                    return
                ahead.put(batch)
            ahead.put(None)
        except Exception as error:  # noqa: BLE001  (raised again by whoever takes it)
            ahead.put(error)

    threading.Thread(target=read, name="reader", daemon=True).start()
    try:
        yield ahead
    finally:  # so that the thread ends, in a program that carries on after an interruption
        abandoned.set()
        while not ahead.empty():
            ahead.get()


def _check_files(files: Sequence[str], output: Path | None) -> None:
    if output == Path("-"):
        raise ConfigError("--verdicts needs a file, as stdout carries the alerts")
    for name in files:
        found = os.fstat(0) if name == "-" else Path(name).stat()
        if output and output.is_file() and os.path.samestat(found, output.stat()):
            raise ConfigError(f"--verdicts would overwrite the input {printable(name)}")


def _print_alert(line: bytes) -> None:
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


def _log_summary(status: Status, rejected: int) -> None:
    if not status["classified"]:
        return
    incidents = status["incidents"]["opened"]
    log.info("%d flows classified, %d rejected, %d incidents", status["classified"], rejected, incidents)
    verdicts = status["verdicts"] | {"none": status["no_verdict"]}
    log.info("verdicts: %s", ", ".join(f"{name} {n}" for name, n in verdicts.items() if n))
    if suppressed := status["incidents"]["suppressed"]:
        log.info("%d matches of rules were suppressed by the host model; --rules-only shows them", suppressed)
    if labelled := status["compared"]:
        log.info(
            "%.2f%% of %d labelled flows got their own class", 100 * status["agreed"] / labelled, labelled
        )
    if status["relabelled"]:
        log.info("%d flows of 5G-NIDD's mislabelled flood were relabelled as UDPFlood", status["relabelled"])


class _VerdictsFile:
    """Opened at the first verdict, so that a refused input leaves an earlier result alone."""

    def __init__(self, path: Path | None, stack: ExitStack) -> None:
        self._path, self._stack = path, stack
        self._writer: csv.CSVWriter | None = None

    def write(self, verdicts: Verdicts) -> None:
        if self._path is None:
            return
        batch = verdict_columns(verdicts)
        if self._writer is None:
            file = self._stack.enter_context(self._path.open("wb"))
            options = csv.WriteOptions(quoting_style="none", quoting_header="none")
            self._writer = self._stack.enter_context(csv.CSVWriter(file, batch.schema, write_options=options))
        self._writer.write_batch(batch)
