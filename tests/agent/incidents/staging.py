"""Running flows through the incident stage, and streams made from the real rows."""

import functools
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fl5g_agent.detection.engine import Engine
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_replay.scenarios.traffic import START, Traffic, generate, in_time_order, load_scenarios
from fl5g_shared.cli.command import GTPU_PORTS
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import load_flows, read_flows
from fl5g_shared.flows.sources import Sources
from fl5g_shared.model.host import WINDOW
from fl5g_shared.model.model import DEFAULT_MODEL, Model, Verdicts

SCENARIOS = load_scenarios()
ATTACKER, VICTIM = "198.51.100.66", "203.0.113.7"
RECORDED = {
    "syn-scan": ("scan", "64.13.134.52"),
    "syn-flood-spoofed": ("flood", "10.10.10.10"),
    "isakmp-reflection": ("flood", "10.10.10.10"),
    "synack-reflection": ("flood", "10.10.10.10"),
}
# 5G-NIDD's captures at station 1: class and tool, rows, and attack rows. The UDP flood is relabelled.
CAPTURES = {
    ("SYNScan", "Nmap"): (11_450, 10_019),
    ("TCPConnectScan", "Nmap"): (11_645, 10_022),
    ("UDPScan", "Nmap"): (10_043, 7_887),
    ("ICMPFlood", "Hping3"): (18_279, 613),
    ("UDPFlood", "Hping3"): (467_717, 457_340),
    ("SYNFlood", "Hping3"): (44_636, 4_792),
    ("HTTPFlood", "Goldeneye"): (93_803, 76_121),
    ("SlowrateDoS", "Slowloris"): (31_015, 6_207),
    ("SlowrateDoS", "Torshammer"): (38_120, 29_885),
}


@functools.cache
def model():
    return Model.load(DEFAULT_MODEL)


def scenario(name, seed=0):
    return SCENARIOS[name].flows(np.random.default_rng(seed))


def called(flows, classes):
    """Verdicts that are given, whatever the flows are."""
    return Verdicts(np.full(len(flows), classes, np.int8), np.ones(len(flows), np.float32))


def feed(stage, flows, verdicts=None, batch=10_000, origin="test", now=0.0):
    verdicts = verdicts or model().classify(flows)
    alerts = []
    for start in range(0, len(flows), batch):
        part = slice(start, start + batch)
        alerts += stage.observe(
            flows.take(part), Verdicts(*(each[part] for each in verdicts)), origin, 0, now
        )
    return alerts


def new_stage(rules=(), **settings):
    stage = Engine(IncidentSettings(**settings))
    stage.allow(rules)
    return stage


def incidents(flows, verdicts=None, batch=10_000, **settings):
    """The closing alert of each incident."""
    stage = new_stage(**settings)
    return in_phase("close", feed(stage, flows, verdicts, batch) + stage.close_all(0))


def in_file(path):
    """The closing alerts of a capture or a file of flows, read as `detect` reads it."""
    engine, alerts = new_stage(), []
    for source in Sources([str(path)], GTPU_PORTS):
        for batch in source.batches:
            alerts += feed(engine, batch.flows) if len(batch.flows) else []
    return in_phase("close", alerts + engine.close_all(0))


def windows_of(flows):
    """The host model's inputs."""
    engine, kept = new_stage(), []
    engine.keep_windows = lambda windows, *_: kept.append(windows)
    feed(engine, flows)
    return np.concatenate([np.zeros(0, WINDOW), *kept])["x"]


def in_phase(phase, alerts):
    return [alert for alert in alerts if alert.phase == phase]


def shifted(flows, seconds):
    moved = flows.take(np.arange(len(flows)))
    moved["StartTime"][:] += seconds
    return moved


def inside(crowd, attack, after=100):
    return in_time_order([crowd, shifted(attack, START + after - attack["StartTime"].min())])


def ordinary_captures(data):
    return [load_flows([path]) for path in sorted((data / "flows/benign").glob("*.csv"))]


def nidd_rows(data):
    """5G-NIDD's rows with corrected labels, and the tool behind each."""
    paths = sorted((data / "5g-nidd").glob("*.csv"))
    readings = [each for path in paths for each in read_flows(path, {"Attack Tool": pa.string()})]
    tools = [tool for each in readings for tool in each.extra["Attack Tool"].to_pylist()]
    return Flows.concat([each.flows for each in readings]).corrected()[0], np.array(tools)


def drawn(flows, among, size, rng):
    return flows.take(rng.choice(np.flatnonzero(among), size))


def with_addresses(flows, seconds, dport, rng):
    ends = generate(Traffic(ATTACKER, VICTIM, len(flows), seconds, dport=dport, state="INT"), rng)
    for name in ("StartTime", "Sport", "Dport"):
        flows[name][:] = ends[name]
    return replace(flows, src=ends.src, dst=ends.dst)
