"""`fl5g demo`: a coordinator and its agents as real processes on loopback, and a log of what they do."""

import json
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from rich.console import Console
from rich.live import Live

from fl5g_agent.store.buffer import read_buffer
from fl5g_shared.cli.display import Section, Status, percent, printable, render
from fl5g_shared.errors import Fl5gError, InputError, StateError
from fl5g_shared.flows.reader import read_flows
from fl5g_shared.model.model import Model
from fl5g_shared.model.scores import Scores
from fl5g_shared.net import free_port
from fl5g_shared.service import children, status_socket
from fl5g_shared.training.dataset import Dataset, Examples

COORDINATOR = "coordinator"
START_SECONDS = 60
LOG_TAIL = 1500
REPLAY_SECONDS = 4
SETTLE_SECONDS = 3  # long enough for a station to report the last of its labels
STALL_SECONDS = 300
MAX_STATIONS = 16

Argument = str | Path
Announce = Callable[[str], None]


class DemoFleet:
    """Each process has a name, under which its log and any state directory are in `folder`.

    The console is served only if there is someone to `announce` it to.
    """

    def __init__(self, folder: Path, announce: Announce | None) -> None:
        self.folder, self._announce = folder, announce
        self.invitation = ""  # the console's address, and a token for it
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children.values():
            child.terminate()
        for child in self._children.values():
            children.stop(child)

    def launch(self, stations: Sequence[str], model: Path, *options: str) -> None:
        home: list[Argument] = ["--state-dir", self.folder / COORDINATOR]
        self.run("fl5g-coordinator", "init", *home, "--address", f"127.0.0.1:{free_port()}", "--model", model)
        ports = "--metrics", "", "--console", f"127.0.0.1:{free_port()}" if self._announce else ""
        self.start(COORDINATOR, "fl5g-coordinator", "run", *home, *options, *ports)
        if self._announce:
            token = self.run("fl5g-coordinator", "token", "add", "demo", "--role", "operator", *home).decode()
            address = self.status(COORDINATOR)["console"]
            self.invitation = f"Open {address} and sign in with this operator's token: {token.strip()}"
            self._announce(self.invitation)
        for name in stations:
            state, kit = self.folder / name, self.folder / f"{name}.kit"
            self.run("fl5g-coordinator", "enroll", name, *home, "--out", kit)
            self.run("fl5g-agent", "join", kit, "--state-dir", state)
            self.start(name, "fl5g-agent", "run", "--state-dir", state, "--model", model, "--metrics", "")

    def start(self, name: str, *command: Argument) -> None:
        with (self.folder / f"{name}.log").open("wb") as log, self.output(name).open("wb") as output:
            self._children[name] = children.spawn(command, stdout=output, stderr=log)

    def run(self, *command: Argument) -> bytes:
        self.start("command", *command)
        self._children["command"].wait()
        self.check()
        del self._children["command"]
        return self.output("command").read_bytes()

    def output(self, name: str) -> Path:
        return self.folder / f"{name}.out"

    def is_replaying(self) -> bool:
        return any(name.startswith("replay-") and one.poll() is None for name, one in self._children.items())

    def model_of(self, name: str) -> Path:
        if not (path := self.folder / name / "models/current.onnx").exists():
            raise Fl5gError(
                f"{name} took no model: {self.status(COORDINATOR)['stations'][name]['last_error']}"
            )
        return path

    def check(self) -> None:
        """Raise if any process has failed."""
        for name, child in self._children.items():
            if child.poll():
                tail = (self.folder / f"{name}.log").read_text(errors="replace")[-LOG_TAIL:].strip()
                raise Fl5gError(f"the demo's {name} ended with status {child.returncode}:\n{tail}")

    def status(self, name: str) -> Status:
        """Waits for a process that is still starting."""
        role = COORDINATOR if name == COORDINATOR else "agent"
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            self.check()
            with suppress(StateError):
                return status_socket.ask(self.folder / name, role)
            time.sleep(0.2)
        return status_socket.ask(self.folder / name, role)


class EventLog:
    """Turns successive statuses into lines about what has changed."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._began = self._last_line = time.monotonic()
        self._rounds = 0
        self._flows: Counter[str] = Counter()
        self._flows_logged: Counter[str] = Counter()
        self._versions: Counter[str] = Counter()
        self._alert_bytes: Counter[str] = Counter()

    def log(self, line: str) -> None:
        self._last_line = time.monotonic()
        self._write(f"{self._last_line - self._began:5.0f} s  {line}")

    def silent_for(self) -> float:
        return time.monotonic() - self._last_line

    def log_rounds(self, coordinator: Status) -> None:
        history = coordinator["history"]
        for record in history[len(history) - (coordinator["rounds"] - self._rounds) :]:
            self._rounds += 1
            trained, accuracy = ", ".join(record["trained"]), record["accuracy"]
            self.log(
                f"round {self._rounds}: "
                + (f"{trained} trained; the model is {record['outcome']}" if trained else record["outcome"])
                + (f", with hold-out accuracy {percent(accuracy)}" if accuracy is not None else "")
            )

    def log_station(self, name: str, agent: Status, alerts: Path) -> None:
        if self._flows[name] == agent["classified"] > self._flows_logged[name]:
            self._flows_logged[name] = agent["classified"]
            self.log(f"{name}: {agent['classified']:,} flows classified, {agent['relabelled']:,} relabelled")
        self._flows[name] = agent["classified"]
        if self._versions[name] != agent["model_version"]:
            self._versions[name] = agent["model_version"]
            self.log(f"{name}: swapped to model {agent['model_version']}")
        self.log_new_alerts(name, alerts)

    def log_new_alerts(self, name: str, alerts: Path) -> None:
        with alerts.open("rb") as file:
            file.seek(self._alert_bytes[name])
            whole_lines = file.read().rpartition(b"\n")[0]
        self.log_alerts(name, whole_lines)
        self._alert_bytes[name] += len(whole_lines)

    def log_alerts(self, name: str, lines: bytes) -> None:
        for record in map(json.loads, lines.strip().splitlines()):
            alert, victim = record["alert"], f" on {record['dest_ip']}" if "dest_ip" in record else ""
            if alert["metadata"]["phase"] == ["open"]:
                self.log(f"{name}: ALERT {alert['signature']}{victim}. {alert['metadata']['reason'][0]}")

    def table(self, coordinator: Status, agents: dict[str, Status]) -> Section:
        scores = {name: percent(one["accuracy"]) for name, one in coordinator["stations"].items()}
        rows = [
            (
                name,
                one["classified"],
                one["alerts"],
                one["model_version"],
                one["buffer"]["flows"],
                scores[name],
            )
            for name, one in agents.items()
        ]
        title = f"Round {coordinator['rounds'] + 1}" if coordinator["training"] else "Between runs"
        return Section(title, rows, ("station", "flows", "alerts", "model", "labels", "accuracy"))


@contextmanager
def stage(announce: Announce | None) -> Iterator[tuple[DemoFleet, EventLog, Live]]:
    """An empty fleet in a temporary folder, and the screen that it reports to."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="fl5g-demo-") as scratch,
        DemoFleet(Path(scratch), announce) as fleet,
        Live(console=Console(stderr=True), auto_refresh=False, transient=True) as screen,
    ):
        write = partial(screen.console.print, markup=False, highlight=False, soft_wrap=True)
        yield fleet, EventLog(write), screen


def run_demo(fleet: DemoFleet, events: EventLog, screen: Live, files: Sequence[Path]) -> dict[str, Any]:
    """A station for each labelled file, learning from an untrained model."""
    if len(files) > MAX_STATIONS:
        raise InputError(f"the demo runs at most {MAX_STATIONS} stations; `fl5g compare` takes more")
    began = time.monotonic()
    sources = {f"station{n}": path.absolute() for n, path in enumerate(files, 1)}
    sizes = {name: _count_flows(path) for name, path in sources.items()}
    events.log(f"starting a coordinator and {len(sources)} stations, with an untrained model")
    first = _untrained(fleet.folder)
    fleet.launch(list(sources), first, "--interval", f"{SETTLE_SECONDS}s")
    for name, path in sources.items():
        fleet.status(name)
        options = ["--state-dir", str(fleet.folder / name), "--rate", str(sizes[name] / REPLAY_SECONDS)]
        fleet.start(f"replay-{name}", "fl5g-replay", path, *options, "--json")
    follow(fleet, list(sources), events, screen)
    stations = [_station_summary(fleet, name, path, first, events) for name, path in sources.items()]
    rounds = fleet.status(COORDINATOR)["rounds"]
    seconds = round(time.monotonic() - began, 1)
    return {"generated": False, "rounds": rounds, "seconds": seconds, "stations": stations}


def summary_sections(summary: dict[str, Any]) -> Iterator[Section]:
    took = f"{summary['rounds']} rounds in {summary['seconds']:.0f} s"
    if summary["generated"]:
        keys = "name", "sent", "classified", "swaps", "alerts_before", "alerts_after"
        yield Section(
            f"{took}, on generated traffic; only the first station was taught",
            [[one[key] for key in keys] for one in summary["stations"]],
            ("station", "sent", "classified", "swaps", "alerts before", "alerts after"),
        )
        return
    yield Section(
        f"{took}, on the given files; hold-out accuracy",
        [
            [one[key] for key in ("name", "file", "sent", "classified", "swaps", "held_out")]
            + [percent(one["accuracy_first"]), percent(one["accuracy_last"])]
            for one in summary["stations"]
        ],
        ("station", "file", "sent", "classified", "swaps", "held out", "untrained", "trained"),
    )


def _count_flows(path: Path) -> int:
    if path.is_fifo():
        raise InputError(f"{path} is a pipe, and the demo reads its input more than once; give a file")
    total = labelled = 0
    for parsed in read_flows(path):
        total += len(parsed.flows)
        labelled += int(np.count_nonzero(parsed.flows.label >= 0))
    if not labelled:
        raise InputError(f"{path} has no labels to learn from: it needs an `Attack Type` or a `Class` column")
    return total


def _untrained(folder: Path) -> Path:
    from fl5g_shared.training.export import untrained  # slow, so only after the files are checked

    (path := folder / "untrained.onnx").write_bytes(untrained())
    return path


def follow(fleet: DemoFleet, names: Sequence[str], events: EventLog, screen: Live) -> None:
    """Log what happens until every flow is classified and every label learnt."""
    busy_at = time.monotonic()
    while time.monotonic() - busy_at < SETTLE_SECONDS:
        time.sleep(0.5)
        coordinator, agents = fleet.status(COORDINATOR), {name: fleet.status(name) for name in names}
        events.log_rounds(coordinator)
        for name, agent in agents.items():
            events.log_station(name, agent, fleet.output(name))
        screen.update(render([events.table(coordinator, agents)]), refresh=True)
        if fleet.is_replaying() or not _is_done(coordinator):
            busy_at = time.monotonic()
        if events.silent_for() > STALL_SECONDS:
            errors = [coordinator["last_error"], *(agent["federation"]["error"] for agent in agents.values())]
            raise Fl5gError(f"nothing has happened for {STALL_SECONDS} s. " + "; ".join(filter(None, errors)))


def _is_done(coordinator: Status) -> bool:
    learnt = all(
        station["online"] and not station["new_labels"] for station in coordinator["stations"].values()
    )
    return bool(learnt and coordinator["rounds"] and not coordinator["training"])


def _station_summary(
    fleet: DemoFleet, name: str, path: Path, first: Path, events: EventLog
) -> dict[str, Any]:
    agent, last = fleet.status(name), fleet.model_of(name)
    events.log(f"{name}: what the trained model finds in {printable(path.name)}")
    events.log_alerts(name, fleet.run("fl5g-agent", "detect", path, "--model", last))
    return {
        "name": name,
        "file": path.name,
        "sent": json.loads(fleet.output(f"replay-{name}").read_bytes())["sent"],
        **{key: agent[key] for key in ("classified", "relabelled", "swaps", "model_version")},
        **accuracies(Dataset.of(read_buffer(fleet.folder / name)).held_out, first, last),
    }


def accuracies(held_out: Examples, first: Path, last: Path) -> dict[str, Any]:
    """Of the flow model, before and after training."""
    x, y = held_out
    return {"held_out": len(y)} | {
        key: Scores.of(y, Model.load(model).probabilities(x).argmax(axis=1)).accuracy if len(y) else None
        for key, model in (("accuracy_first", first), ("accuracy_last", last))
    }
