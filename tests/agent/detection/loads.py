"""Generated loads that must not blind detection, at a size for tests or for the benchmark."""

from dataclasses import replace

import numpy as np

from fl5g_agent.detection.records import SCANNED
from fl5g_replay.scenarios.traffic import Traffic, generate, hosts, in_time_order
from fl5g_shared.flows.schema import BENIGN
from tests.agent.incidents.staging import VICTIM, called, feed, new_stage, shifted

SYN = {"state": "REQ", "sent": (1, 54)}
FLOOD_TARGETS = ("the scanned host", "another host", "a new host each")
STEP = 5  # seconds


def spoofed_flood(target, rate, seconds):
    """Batches of SYNs with a new source in each."""
    size = rate * STEP
    victim = VICTIM if target == FLOOD_TARGETS[0] else "192.0.2.1"
    flood = generate(Traffic("11.0.0.1", victim, size, STEP, **SYN), np.random.default_rng(0))
    for step in range(seconds // STEP):
        block, first = divmod(step * size, 1 << 24)
        numbers = (np.arange(size) + first) * 2_654_435_761 % (1 << 24)
        victims = hosts(f"{60 + block}.0.0.0/8", numbers[::-1]) if target == FLOOD_TARGETS[2] else flood.dst
        yield replace(shifted(flood, STEP * step), src=hosts(f"{11 + block}.0.0.0/8", numbers), dst=victims)


def scans_found(target, rate, seconds):
    """How many of 50 scans, each of 25 ports while the flood lasts, a rule has matched."""
    rng, engine = np.random.default_rng(0), new_stage()
    victims = [VICTIM if target == FLOOD_TARGETS[0] else f"10.{n}.0.7" for n in range(50)]
    scans = in_time_order(
        [
            generate(Traffic(f"172.16.{n}.9", victim, 25, seconds, dport=(100, 1024), **SYN), rng)
            for n, victim in enumerate(victims)
        ]
    )
    steps = scans["StartTime"] % 3600 // STEP
    for step, flood in enumerate(spoofed_flood(target, rate, seconds)):
        flows = in_time_order([flood, scans.take(np.flatnonzero(steps == step))])
        feed(engine, flows, called(flows, BENIGN))
    return (
        np.count_nonzero(engine.tracker.claimed[0]["adds"] == SCANNED) // 2
    )  # each has a twin for early reports
