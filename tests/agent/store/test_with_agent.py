"""An operator's day beside a real agent."""

import json
import time

import numpy as np

from fl5g_shared import wire
from fl5g_shared.vocabulary import Proto, State
from tests.agent.sending import pusher, status_when
from tests.agent.store.traffic import VICTIM, counts, flows
from tests.processes import agent, run, status, wait_for

PORTS = 300


def scan(state_dir, victim):
    probes = {"Proto": Proto.TCP, "State": State.REQ, "SrcPkts": 1, "SrcBytes": 58, "sTtl": 45, "SrcWin": 0}
    times = time.time() - np.linspace(3, 0, PORTS)
    batch = flows(PORTS, **probes, DstAddr=victim, Sport=40_000, Dport=1 + np.arange(PORTS), StartTime=times)
    with pusher(state_dir) as push:
        push.send_multipart(wire.encode(batch, wire.Envelope("sensor", victim, 0)))


def test_a_dismissal_outlives_a_kill_and_silences_that_victim_alone(tmp_path):
    def operator(*words):
        return json.loads(run("fl5g-agent", *words, "--state-dir", tmp_path, "--json").stdout)

    flags = "--metrics", "", "--alerts", tmp_path / "eve.json"
    with agent(tmp_path, *flags) as first:
        scan(tmp_path, VICTIM)
        (incident,) = wait_for(lambda: operator("incidents", "list"))
        wait_for(lambda: status(tmp_path)["history"]["flows"] == PORTS)
        assert operator("incidents", "dismiss", incident["id"])["matched"] == PORTS
        first.kill()
    assert counts(tmp_path) == {"Benign": PORTS}
    with agent(tmp_path, *flags):
        scan(tmp_path, VICTIM)
        scan(tmp_path, "198.51.100.8")
        status_when(tmp_path, classified=2 * PORTS)
    listed = [(each["victim"], each["state"], each["judgement"]) for each in operator("incidents", "list")]
    assert listed == [(VICTIM, "closed", "dismissed"), ("198.51.100.8", "closed", None)]
