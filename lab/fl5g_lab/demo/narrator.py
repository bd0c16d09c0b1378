"""Turning the statuses of a fleet into lines about what has just happened."""

import json
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from fl5g_shared.process.display import Section, Status, percent


class Narrator:
    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._began = self._spoke = time.monotonic()
        self._rounds = 0
        self._flows: Counter[str] = Counter()
        self._flows_told: Counter[str] = Counter()
        self._versions: Counter[str] = Counter()
        self._alert_bytes: Counter[str] = Counter()

    def say(self, line: str) -> None:
        self._spoke = time.monotonic()
        self._write(f"{self._spoke - self._began:5.0f} s  {line}")

    def silent_for(self) -> float:
        return time.monotonic() - self._spoke

    def tell_rounds(self, coordinator: Status) -> None:
        history = coordinator["history"]
        for record in history[len(history) - (coordinator["rounds"] - self._rounds) :]:
            self._rounds += 1
            self.say(
                f"round {self._rounds}: {len(record['trained'])} stations trained; the model is "
                f"{record['outcome']}, with hold-out accuracy {percent(record['accuracy'])}"
            )

    def tell_station(self, name: str, agent: Status, alerts: Path) -> None:
        if self._flows[name] == agent["classified"] > self._flows_told[name]:
            self._flows_told[name] = agent["classified"]
            self.say(f"{name}: {agent['classified']:,} flows classified, {agent['relabelled']:,} relabelled")
        self._flows[name] = agent["classified"]
        if self._versions[name] != agent["model_version"]:
            self._versions[name] = agent["model_version"]
            self.say(f"{name}: swapped to model {agent['model_version']}")
        whole_lines = alerts.read_bytes().rpartition(b"\n")[0]
        self.tell_alerts(name, whole_lines[self._alert_bytes[name] :])
        self._alert_bytes[name] = len(whole_lines)

    def tell_alerts(self, name: str, lines: bytes) -> None:
        for record in map(json.loads, lines.strip().splitlines()):
            alert, victim = record["alert"], f" on {record['dest_ip']}" if "dest_ip" in record else ""
            if alert["metadata"]["phase"] == ["open"]:
                self.say(f"{name}: ALERT {alert['signature']}{victim}. {alert['metadata']['reason'][0]}")

    def board(self, coordinator: Status, agents: dict[str, Status]) -> Section:
        rows = [
            (
                *(
                    name,
                    agent["classified"],
                    agent["alerts"],
                    agent["model_version"],
                    agent["buffer"]["flows"],
                ),
                percent(coordinator["stations"][name]["accuracy"]),
            )
            for name, agent in agents.items()
        ]
        title = f"Round {coordinator['rounds'] + 1}" if coordinator["training"] else "Between runs"
        return Section(title, rows, ("station", "flows", "alerts", "model", "labels", "accuracy"))
