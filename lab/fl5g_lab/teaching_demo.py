"""`fl5g demo` without files: two stations miss an attack, one is taught, and the other then alerts."""

import json
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from rich.live import Live

from fl5g_lab.demo import COORDINATOR, DemoFleet, EventLog, accuracies, follow
from fl5g_replay.scenarios.ra_csv import write_csv
from fl5g_replay.scenarios.station import benign_stream
from fl5g_replay.scenarios.traffic import START, Traffic, generate, in_time_order
from fl5g_shared.errors import Fl5gError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.model.model import DEFAULT_MODEL
from fl5g_shared.training.dataset import Examples

TAUGHT, OTHER = STATIONS = "station1", "station2"
REQUESTS, SECONDS, ORDINARY_FLOWS = 100, 15, 1500
ALERT_SECONDS = 3  # the host model lets the rules go first, for a second
WAIT_SECONDS = 60


def faint_attack(rng: np.random.Generator, source: str, victim: str) -> Flows:
    """Like HTTP requests, too few for any rule, among subscribers' ordinary flows."""
    answered: dict[str, Any] = {"state": "FIN", "handshake": True, "sent": (6, 110), "received": (5, 420)}
    requests = generate(Traffic(source, victim, REQUESTS, SECONDS, label="HTTPFlood", **answered), rng)
    return in_time_order([requests, benign_stream(rng, ORDINARY_FLOWS, SECONDS)])


class Story:
    def __init__(self, fleet: DemoFleet, events: EventLog) -> None:
        self._fleet, self._events = fleet, events
        self._attacks = 0
        self.sent: Counter[str] = Counter()
        self.last: dict[str, Flows] = {}

    def attack(self, *names: str) -> dict[str, int]:
        """Replay a new attack to each of these stations, without labels, and count the alerts that follow."""
        fleet, before = self._fleet, {name: self._fleet.status(name)["alerts"] for name in names}
        for name in names:
            self._attacks += 1
            source, victim = f"10.46.0.{self._attacks}", f"192.0.2.{10 * self._attacks}"
            flows = self.last[name] = faint_attack(np.random.default_rng(self._attacks), source, victim)
            flows["StartTime"][:] += round(time.time() - SECONDS - START)
            with (path := fleet.folder / f"generated{self._attacks}.csv").open("wb") as file:
                write_csv(flows, file)
            self._events.log(f"{name}: {source} sends {victim} {REQUESTS} like HTTP requests in {SECONDS} s")
            report = fleet.run("fl5g-replay", path, "--state-dir", fleet.folder / name, "--json")
            self.sent[name] += json.loads(report)["sent"]
        self.wait(lambda: all(fleet.status(name)["classified"] == self.sent[name] for name in names))
        time.sleep(ALERT_SECONDS)
        alerts = {}
        for name in names:
            agent = fleet.status(name)
            self._events.log_new_alerts(name, fleet.output(name))
            alerts[name] = agent["alerts"] - before[name]
            if not alerts[name]:
                self._events.log(f"{name}: no alert")
        return alerts

    def teach(self, name: str, source: str) -> None:
        words = ["label", "range", "--class", "HTTPFlood", "--address", source, "--from", "10m ago"]
        self._events.log(f"{name}: fl5g-agent {' '.join(words[:-1])} '{words[-1]}'")
        said = self._fleet.run("fl5g-agent", *words, "--state-dir", self._fleet.folder / name)
        for line in said.decode().splitlines():
            self._events.log(f"{name}: {line}")

    def wait(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise Fl5gError(f"the demo's stations have made no progress for {WAIT_SECONDS} s")
            time.sleep(0.2)


def run_story(fleet: DemoFleet, events: EventLog, screen: Live) -> dict[str, Any]:
    began = time.monotonic()
    events.log("the traffic is generated, so its accuracy says nothing of real traffic")
    events.log("starting a coordinator and 2 stations, with the default model")
    fleet.launch(STATIONS, DEFAULT_MODEL)
    story = Story(fleet, events)
    before = story.attack(*STATIONS)
    story.wait(lambda: all(one["online"] for one in fleet.status(COORDINATOR)["stations"].values()))
    story.teach(TAUGHT, "10.46.0.1")
    follow(fleet, STATIONS, events, screen)
    events.log(f"{OTHER} has no labels, and none of {TAUGHT}'s flows: only weights were exchanged")
    after = story.attack(*STATIONS)
    stations = []
    for name in STATIONS:
        agent, fresh = fleet.status(name), Examples.of(story.last[name])
        stations.append(
            {"name": name, "file": "generated", "sent": story.sent[name]}
            | {key: agent[key] for key in ("classified", "relabelled", "swaps", "model_version")}
            | accuracies(fresh, DEFAULT_MODEL, fleet.model_of(name))
            | {"alerts_before": before[name], "alerts_after": after[name]}
        )
    rounds = fleet.status(COORDINATOR)["rounds"]
    seconds = round(time.monotonic() - began, 1)
    return {"generated": True, "rounds": rounds, "seconds": seconds, "stations": stations}
