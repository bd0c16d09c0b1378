"""A fleet that ran under release 2400901, started again with this one."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.fleet import Fleet

WEBHOOK = ("127.53.71.1", 28444)  # in the stations' configuration; nothing listened while they ran


@contextmanager
def webhook():
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(WEBHOOK, Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield received
        finally:
            server.shutdown()


@pytest.mark.timeout(600)
def test_it_keeps_all_it_had_and_finishes_its_run(old, reports):
    names = "north", "south"
    alerts = [
        json.loads(line) for name in names for line in (old / name / "eve.json").read_text().splitlines()
    ]
    (old / "hub").rename(old / "coordinator")
    with webhook() as received, Fleet(old, config=(old / "coordinator.toml").read_text()) as fleet:

        def listed(name, what):
            return json.loads(fleet.at(name, *what.split(), "--json").stdout)

        for name in names:
            fleet.start_station(name, (old / f"{name}.toml").read_text())
            assert fleet.agent(name)["model_version"] == 2
        fleet.wait(lambda: all(alert in received for alert in alerts))
        fleet.wait(lambda: all(each["state"] == "closed" for each in listed("south", "incidents list")))
        fleet.at("south", "model", "unpin")
        fleet.start_coordinator()
        status = fleet.settle(*names, above=2)
        assert [record["number"] for record in status["history"][:4]] == [1, 2, 3, 4]
        assert status["history"][2]["trained"] == list(names)
        for name in names:
            for what in "incidents list", "label list", "allow list":
                before = json.loads(reports[name][f"{what} --json"])
                assert [each["id"] for each in listed(name, what)] == [each["id"] for each in before]
            before = json.loads(reports[name]["buffer show --json"])
            assert listed(name, "buffer show")["classes"] == before["classes"]
            assert not any(
                fleet.agent(name)[part]["error"] for part in ("buffer", "history", "model", "allow")
            )
    assert not list(old.rglob("*damaged*"))
