"""A real console on a coordinator that runs no rounds."""

import re
import time
from contextlib import ExitStack

import httpx

from fl5g_coordinator import commands
from fl5g_coordinator.console import serving
from fl5g_coordinator.console.tokens import TokenStore
from fl5g_coordinator.coordinator import Coordinator
from fl5g_coordinator.settings import CoordinatorSettings
from fl5g_shared.cli import command
from fl5g_shared.federation.sync import Health, IncidentReport, PolicyState, SyncRequest

HEALTHY, NO_POLICY = Health(started=1), PolicyState()


def do(home, *words):
    parser = command.parser_for("fl5g-coordinator", "", commands)
    args = parser.parse_args([*map(str, words), "--state-dir", str(home)])
    args.handler(args)


def report(incident_id, **changes):
    now = time.time()
    named = {"kind": "flood", "class_name": "UDPFlood", "attack": "UDP flood", "rule": "udp-flood"}
    return IncidentReport(incident_id, **named | {"opened": now, "updated": now, "is_open": True} | changes)


class Site(ExitStack):
    def __init__(self, folder, **settings):
        super().__init__()
        self.home = folder / "home"
        do(self.home, "init", "--address", "127.0.0.1:8443")
        (scratch := folder / "scratch").mkdir()
        self.coordinator = Coordinator(
            self.home, CoordinatorSettings(console="127.0.0.1:0", **settings), scratch
        )
        self.server = self.enter_context(serving.serve(self.coordinator, None))
        self.url, self.tokens = self.coordinator.console_url, TokenStore(self.home)
        self.secrets = {role: self.tokens.add(role, role, time.time()) for role in ("viewer", "operator")}

    def client(self, secret=None, verify=False):
        headers = {"Authorization": f"Bearer {secret}"} if secret else {}
        return self.enter_context(
            httpx.Client(base_url=self.url, headers=headers, verify=verify, trust_env=False)
        )

    def signed_in(self, secret):
        """A client with a session, and what its forms must send."""
        client = self.client()
        page = client.post("/sign-in", data={"token": secret}, follow_redirects=True)
        return client, re.search(r'name="csrf" value="(\w+)"', page.text)[1]

    def enroll(self, name):
        self.coordinator.registry.add(name, f"key of {name}", f"token of {name}")

    def sync(self, name, *incidents, health=HEALTHY, policy=NO_POLICY, results=()):
        told = SyncRequest(health, policy, incidents, results)
        self.coordinator.fleet.store(name, told)
        return self.coordinator.fleet.answer(name, told)
