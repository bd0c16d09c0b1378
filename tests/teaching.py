"""Generated traffic to teach with, and what a model makes of it."""

import time

import numpy as np

from fl5g_agent.detection.engine import Engine
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_lab.teaching_demo import faint_attack
from fl5g_replay.scenarios.traffic import START, Traffic, generate, in_time_order
from fl5g_shared.flows.schema import BENIGN, UNLABELLED
from fl5g_shared.training.dataset import Examples


def attack(number):
    return faint_attack(np.random.default_rng(number), f"10.46.{number}.9", f"192.0.2.{number + 1}")


def monitor(number, hosts=90, period=30):
    """Tries one port of the same hosts again and again. A fifth of them answer."""
    rng, source, up = np.random.default_rng(number), f"10.47.{number}.9", hosts // 5
    answered = {"state": "FIN", "handshake": True, "sent": (4, 68), "received": (3, 68)}
    kinds = (0, up, answered), (128, hosts - up, {"state": "REQ", "sent": (1, 74)})
    parts = [
        Traffic(source, f"172.16.{number}.{first}/25", count, 3, targets=count, dport=9100, start=at, **kind)
        for at in range(0, 8 * period, period)
        for first, count, kind in kinds
    ]
    return in_time_order([generate(part, rng) for part in parts])


def alerts(model, flows, keep_windows=None):
    engine = Engine(IncidentSettings())
    engine.decisions.model, engine.keep_windows = model.host, keep_windows
    raised = engine.observe(flows, model.classify(flows), "test", 0, 0.0) + engine.tick(2.0)
    return list({alert.incident_id: alert for alert in raised}.values())


def windows(model, flows, label):
    """The windows of the attack among the flows or, if there is none, all of them, with this label."""
    kept = []
    alerts(model, flows, lambda some, *_: kept.append(some.copy()))
    found = np.concatenate(kept)
    x = found["x"][found["label"] > BENIGN] if flows.label.any() else found["x"]
    return Examples(np.ascontiguousarray(x), np.full(len(x), label, np.int8))


def recent(*parts):
    """Unlabelled, and over by now."""
    flows = in_time_order(parts).labelled(UNLABELLED)
    flows["StartTime"][:] += time.time() - 600 - START
    return flows
