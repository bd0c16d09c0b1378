"""The demo itself: what is played, what is told as it happens, and the summary."""

import json
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.live import Live

from fl5g_agent.store.buffer import read_buffer
from fl5g_lab.demo.fleet import COORDINATOR, Fleet
from fl5g_lab.demo.narrator import Narrator
from fl5g_replay.generated.ra_csv import write_csv
from fl5g_replay.generated.station import station_stream
from fl5g_shared.errors import Fl5gError, InputError
from fl5g_shared.federation.examples import Examples
from fl5g_shared.learning.model import Model
from fl5g_shared.learning.scores import Scores
from fl5g_shared.process.display import Section, Status, percent, printable, render
from fl5g_shared.reading.files import read_flows

GENERATED_FLOWS = 12_000
REPLAY_SECONDS = 4
SETTLE_SECONDS = 3  # long enough for a station to report the last of its labels
STALL_SECONDS = 300
MAX_STATIONS = 16


def run_demo(files: Sequence[Path]) -> dict[str, Any]:
    if len(files) > MAX_STATIONS:
        raise InputError(f"the demo runs at most {MAX_STATIONS} stations; `fl5g compare` takes more")
    began = time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="fl5g-demo-") as scratch,
        Fleet(Path(scratch)) as fleet,
        Live(console=Console(stderr=True), auto_refresh=False, transient=True) as screen,
    ):
        narrator = Narrator(
            lambda line: screen.console.print(line, markup=False, highlight=False, soft_wrap=True)
        )
        if not files:
            narrator.say("the traffic is generated, so its accuracy says nothing of real traffic")
        sources = {
            f"station{n}": path.absolute() for n, path in enumerate(files or _generate(fleet.folder), 1)
        }
        sizes = {name: _count_flows(path) for name, path in sources.items()}
        narrator.say(f"starting a coordinator and {len(sources)} stations, with an untrained model")
        first = _untrained(fleet.folder)
        fleet.launch(list(sources), first, interval=f"{SETTLE_SECONDS}s")
        for name, path in sources.items():
            fleet.status(name)
            options = ["--state-dir", str(fleet.folder / name), "--rate", str(sizes[name] / REPLAY_SECONDS)]
            fleet.start(f"replay-{name}", "fl5g-replay", path, *options, "--json")
        _follow(fleet, list(sources), narrator, screen)
        stations = [_conclude(fleet, name, path, first, narrator) for name, path in sources.items()]
        rounds = fleet.status(COORDINATOR)["rounds"]
    seconds = round(time.monotonic() - began, 1)
    return {"generated": not files, "rounds": rounds, "seconds": seconds, "stations": stations}


def summary_sections(summary: dict[str, Any]) -> Iterator[Section]:
    traffic = "generated traffic" if summary["generated"] else "the given files"
    yield Section(
        f"{summary['rounds']} rounds in {summary['seconds']:.0f} s, on {traffic}; hold-out accuracy",
        [
            [one[key] for key in ("name", "file", "sent", "classified", "swaps", "held_out")]
            + [percent(one["accuracy_first"]), percent(one["accuracy_last"])]
            for one in summary["stations"]
        ],
        ("station", "file", "sent", "classified", "swaps", "held out", "untrained", "trained"),
    )


def _generate(folder: Path) -> Iterator[Path]:
    for seed in 1, 2:
        with (path := folder / f"generated{seed}.csv").open("wb") as file:
            write_csv(station_stream(np.random.default_rng(seed), GENERATED_FLOWS), file, labels=True)
        yield path


def _count_flows(path: Path) -> int:
    if path.is_fifo():
        raise InputError(f"{path} is a pipe, and the demo reads its input more than once; give a file")
    total = labelled = 0
    for reading in read_flows(path):
        total += len(reading.flows)
        labelled += int(np.count_nonzero(reading.flows.label >= 0))
    if not labelled:
        raise InputError(f"{path} has no labels to learn from: it needs an `Attack Type` or a `Class` column")
    return total


def _untrained(folder: Path) -> Path:
    from fl5g_shared.learning.export import untrained  # slow, so only after the files are checked

    (path := folder / "untrained.onnx").write_bytes(untrained())
    return path


def _follow(fleet: Fleet, names: list[str], narrator: Narrator, screen: Live) -> None:
    """Tell what happens until every flow is classified and every label learnt."""
    busy_at = time.monotonic()
    while time.monotonic() - busy_at < SETTLE_SECONDS:
        time.sleep(0.5)
        coordinator, agents = fleet.status(COORDINATOR), {name: fleet.status(name) for name in names}
        narrator.tell_rounds(coordinator)
        for name, agent in agents.items():
            narrator.tell_station(name, agent, fleet.output(name))
        screen.update(render([narrator.board(coordinator, agents)]), refresh=True)
        if not all(fleet.has_ended(f"replay-{name}") for name in names) or not _is_done(coordinator):
            busy_at = time.monotonic()
        if narrator.silent_for() > STALL_SECONDS:
            errors = [coordinator["last_error"], *(agent["federation"]["error"] for agent in agents.values())]
            raise Fl5gError(f"nothing has happened for {STALL_SECONDS} s. " + "; ".join(filter(None, errors)))


def _is_done(coordinator: Status) -> bool:
    learnt = all(
        station["online"] and not station["new_labels"] for station in coordinator["stations"].values()
    )
    return bool(learnt and coordinator["rounds"] and not coordinator["training"])


def _conclude(fleet: Fleet, name: str, path: Path, first: Path, narrator: Narrator) -> dict[str, Any]:
    agent, last = fleet.status(name), fleet.folder / name / "models/current.onnx"
    if not last.exists():
        raise Fl5gError(f"{name} took no model: {fleet.status(COORDINATOR)['stations'][name]['last_error']}")
    narrator.say(f"{name}: what the trained model finds in {printable(path.name)}")
    narrator.tell_alerts(name, fleet.run("fl5g-agent", "detect", path, "--model", last))
    x, y = Examples.of(read_buffer(fleet.folder / name)).held_out
    accuracies = [
        Scores.of(y, Model.load(model).probabilities(x).argmax(axis=1)).accuracy if len(y) else None
        for model in (first, last)
    ]
    return {
        "name": name,
        "file": path.name,
        "sent": json.loads(fleet.output(f"replay-{name}").read_bytes())["sent"],
        **{key: agent[key] for key in ("classified", "relabelled", "swaps", "model_version")},
        "held_out": len(y),
        **dict(zip(("accuracy_first", "accuracy_last"), accuracies, strict=True)),
    }
