"""A coordinator and its agents as real processes on loopback, set up with an operator's commands."""

import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from fl5g_shared.errors import Fl5gError, StateError
from fl5g_shared.process import status_socket, supervision
from fl5g_shared.process.display import Status
from fl5g_shared.process.ports import free_port

COORDINATOR = "coordinator"
START_SECONDS = 60
LOG_TAIL = 1500

Words = str | Path


class Fleet:
    """Each process has a name, under which its log and any state directory are in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children.values():
            child.terminate()
        for child in self._children.values():
            supervision.stop(child)

    def launch(self, stations: Sequence[str], model: Path, interval: str) -> None:
        home: list[Words] = ["--state-dir", self.folder / COORDINATOR]
        self.run("fl5g-coordinator", "init", *home, "--address", f"127.0.0.1:{free_port()}", "--model", model)
        self.start(COORDINATOR, "fl5g-coordinator", "run", *home, "--interval", interval, "--metrics", "")
        for name in stations:
            state, kit = self.folder / name, self.folder / f"{name}.kit"
            self.run("fl5g-coordinator", "enroll", name, *home, "--out", kit)
            self.run("fl5g-agent", "join", kit, "--state-dir", state)
            self.start(name, "fl5g-agent", "run", "--state-dir", state, "--model", model, "--metrics", "")

    def start(self, name: str, *command: Words) -> None:
        with (self.folder / f"{name}.log").open("wb") as log, self.output(name).open("wb") as output:
            self._children[name] = supervision.spawn(command, stdout=output, stderr=log)

    def run(self, *command: Words) -> bytes:
        self.start("command", *command)
        self._children["command"].wait()
        self.check()
        del self._children["command"]
        return self.output("command").read_bytes()

    def output(self, name: str) -> Path:
        return self.folder / f"{name}.out"

    def has_ended(self, name: str) -> bool:
        return self._children[name].poll() is not None

    def check(self) -> None:
        """Raise if any process has failed."""
        for name, child in self._children.items():
            if child.poll():
                said = (self.folder / f"{name}.log").read_text(errors="replace")[-LOG_TAIL:].strip()
                raise Fl5gError(f"the demo's {name} ended with status {child.returncode}:\n{said}")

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
