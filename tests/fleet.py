"""A federation of real processes, driven through its commands."""

import json
import re
import subprocess
from contextlib import ExitStack

import numpy as np
import psutil

from fl5g_coordinator.status import read_status
from fl5g_shared import wire
from fl5g_shared.errors import StateError
from fl5g_shared.net import free_port
from fl5g_shared.service import children, status_socket
from fl5g_shared.training.synthetic import synthetic_flows
from tests.agent.sending import pusher
from tests.processes import run, wait_for

PATIENCE = 180
QUICK_ROUNDS = "[learning]\nrounds = 3\n"
EAGER_TRAINER = "[federation]\nnice = 0\n"  # other tests keep the processor busy


def descendant(process, word):
    """The process under this one whose command line has the word, if there is one."""
    for child in psutil.Process(process.pid).children(recursive=True):
        try:
            if any(word in argument for argument in child.cmdline()[:5]):
                return child
        except psutil.NoSuchProcess:
            continue
    return None


class Fleet(ExitStack):
    """`within` gives the words to put before a role's command, to enter a network namespace, say."""

    def __init__(self, folder, *, address=None, model=None, config=QUICK_ROUNDS, within=lambda name: []):
        super().__init__()
        self.folder, self.home, self.within = folder, folder / "coordinator", within
        self.address = address or f"127.0.0.1:{free_port()}"
        self.initial = ["--model", model] if model else []
        self.processes = {}
        self.config = folder / "coordinator.toml"
        self.config.write_text(config)
        if not any(self.home.glob("*")):
            self.command("init", "--address", self.address, *self.initial)

    def command(self, *args, **options):
        return run("fl5g-coordinator", *args, "--state-dir", self.home, **options)

    def at(self, name, *args, **options):
        return run("fl5g-agent", *args, "--state-dir", self.folder / name, **options)

    def kit(self, name):
        return self.folder / f"{name}.kit"

    def enroll(self, name):
        self.command("enroll", name, "--out", self.kit(name))
        self.at(name, "join", self.kit(name))

    def start_coordinator(self, *args, **options):
        command = ["fl5g-coordinator", "run", "--state-dir", self.home, "--config", self.config]
        return self._start("coordinator", [*command, "--console", "", *args], self.status, options)

    def start_station(self, name, config=EAGER_TRAINER, **options):
        settings = self.folder / f"{name}.toml"
        settings.write_text(config)
        command = [
            "fl5g-agent",
            "run",
            "--state-dir",
            self.folder / name,
            "--config",
            settings,
            *self.initial,
        ]
        return self._start(name, command, lambda: self.agent(name), options)

    def stop(self, name):
        children.stop(self.processes[name], grace=30)

    def status(self):
        try:
            return read_status(self.home)
        except StateError:
            return {}

    def station(self, name):
        return self.status().get("stations", {}).get(name, {})

    def agent(self, name):
        try:
            return status_socket.ask(self.folder / name, "agent")
        except StateError:
            return {}

    def label(self, name, seed, per_class=60):
        """Put generated, labelled flows into a station's buffer by way of its agent."""
        self.send(name, synthetic_flows(np.random.default_rng(seed), per_class))

    def send(self, name, flows, origin="generated"):
        """Return once the agent has classified them."""
        expected = self.agent(name)["classified"] + len(flows)
        with pusher(self.folder / name) as sender:
            sender.send_multipart(wire.encode(flows, wire.Metadata(origin)))
        self.wait(lambda: self.agent(name).get("classified") == expected)

    def swaps(self, name):
        """The versions that a station has swapped to, in order, over all its lives."""
        return [int(version) for version in re.findall(r"swapped to model (\d+)", self.log(name))]

    def wait(self, condition, timeout=PATIENCE):
        try:
            return wait_for(condition, timeout, every=0.25)
        except AssertionError as error:
            logs = (f"--- {log.name}\n{log.read_text()[-4000:]}" for log in self.folder.glob("*.log"))
            raise AssertionError("\n".join([str(error), json.dumps(self.status())[:4000], *logs])) from None

    def wait_online(self, *names):
        self.wait(lambda: all(self.station(name).get("online") for name in names))

    def settle(self, *names, above=0):
        """Wait until no run is under way and these stations run the leading model. Give the status then."""

        def settled():
            status = self.status()
            versions = {self.agent(name).get("model_version") for name in names}
            rested = status and not status["training"] and status["model_version"] > above
            return rested and versions == {status["model_version"]} and status

        return self.wait(settled)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def _start(self, name, command, status, options):
        with (self.folder / f"{name}.log").open("ab") as log:
            words = [*self.within(name), *command, "--metrics", ""]
            child = children.spawn(words, **{"stdout": subprocess.DEVNULL, "stderr": log, **options})
        self.processes[name] = child
        self.callback(children.stop, child, 30)
        self.wait(lambda: child.poll() is not None or status())
        assert child.poll() is None, self.log(name)
        return child


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
