"""An operator's day beside a real agent."""

import json
import sqlite3
import time
from contextlib import closing

import numpy as np

from fl5g_shared import wire
from fl5g_shared.flows.schema import Proto, State
from tests.agent.sending import pusher, status_when
from tests.agent.store.traffic import VICTIM, counts, flows
from tests.processes import agent, run, status, wait_for

PORTS = 300


def scan(state_dir, victim):
    probes = {"Proto": Proto.TCP, "State": State.REQ, "SrcPkts": 1, "SrcBytes": 58, "sTtl": 45, "SrcWin": 0}
    times = time.time() - np.linspace(3, 0, PORTS)
    batch = flows(PORTS, **probes, DstAddr=victim, Sport=40_000, Dport=1 + np.arange(PORTS), StartTime=times)
    with pusher(state_dir) as push:
        push.send_multipart(wire.encode(batch, wire.Metadata("sensor", victim, 0)))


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


def test_traffic_that_raised_nothing_can_be_labelled_and_the_status_follows_it(tmp_path):
    def operator(*words):
        return json.loads(run("fl5g-agent", *words, "--state-dir", tmp_path, "--json").stdout)

    asked = {
        "Proto": Proto.UDP,
        "State": State.CON,
        "SrcPkts": 9,
        "DstPkts": 1,
        "DstBytes": 9000,
        "Dport": 7777,
    }
    times = time.time() - np.linspace(15, 0, 30)
    with agent(tmp_path, "--metrics", "", "--rules-only"):
        with pusher(tmp_path) as push:
            batch = flows(30, first=9000, **asked, Sport=40_000 + np.arange(30), StartTime=times)
            push.send_multipart(wire.encode(batch, wire.Metadata("sensor", "run", 0)))
        wait_for(lambda: status(tmp_path)["history"]["windows"])
        label = operator("label", "range", "--from", "5m", "--address", VICTIM, "--class", "UDPFlood")
        assert label["windows"] > label["ordinary_windows"]
        wait_for(lambda: (labels := status(tmp_path)["labels"])["learnt"] or labels["not_learnt"])
        assert operator("incidents", "list") == operator("incidents", "suppressed") == []


def test_an_open_that_was_sent_and_not_yet_stored_gets_its_close_after_a_kill(tmp_path):
    alerts = tmp_path / "eve.json"
    flags = "--metrics", "", "--alerts", alerts
    with agent(tmp_path, *flags) as first, closing(sqlite3.connect(tmp_path / "incidents.db")) as db:
        db.execute("BEGIN IMMEDIATE")  # as good as a slow disk
        scan(tmp_path, VICTIM)
        wait_for(lambda: alerts.exists() and alerts.read_text())
        first.kill()
        first.wait()
    for _ in range(2):
        with agent(tmp_path, *flags):
            pass
    sent = [json.loads(line)["alert"]["metadata"] for line in dict.fromkeys(alerts.read_text().splitlines())]
    assert [each["phase"] for each in sent] == [["open"], ["close"]]
    assert sent[0]["incident_id"] == sent[1]["incident_id"]
