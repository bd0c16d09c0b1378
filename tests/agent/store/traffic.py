"""Made-up flows and alerts for the store's tests."""

import time

import numpy as np

from fl5g_agent.incidents.alert import Alert, Totals
from fl5g_agent.incidents.eve import to_eve
from fl5g_agent.settings import BufferSettings, HistorySettings
from fl5g_agent.store.buffer import TrainingBuffer, read_buffer
from fl5g_agent.store.history import History
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model.model import Verdicts
from fl5g_shared.rules.attacks import Attack

SOURCE, VICTIM = "192.0.2.1", "198.51.100.7"


def flows(size, label=None, first=0, **columns):
    """Distinct vectors, numbered by their SrcBytes from `first`."""
    usual = {"SrcBytes": np.arange(first, first + size), "SrcAddr": SOURCE, "DstAddr": VICTIM}
    return Flows.of(size, **usual | {"Class": CLASSES.index(label) if label else -1} | columns)


def fill(state_dir, *batches, origin="file", per_class=10_000):
    with TrainingBuffer(state_dir, BufferSettings(per_class)) as buffer:
        for batch in batches:
            buffer.add(batch, origin)
    return buffer


def judged(batch, verdict="Benign"):
    return Verdicts(np.full(len(batch), CLASSES.index(verdict), np.int8), np.ones(len(batch), np.float32))


def remember(state_dir, batch, verdict="Benign", origin="sensor", now=None):
    with History(state_dir, HistorySettings()) as history:
        history.add(batch, judged(batch, verdict), origin, now or time.time())


def counts(state_dir):
    labels = read_buffer(state_dir).label
    return {CLASSES[code]: int((labels == code).sum()) for code in np.unique(labels)}


def alert(samples, incident_id="abc123", basis="verdicts", phase="close", victim=VICTIM, attack=None):
    """An alert, by default on a SYN scan, and its EVE record."""
    times = samples["StartTime"]
    first, last = (times.min(), times.max()) if victim else (None, None)
    made = Alert(
        incident_id=incident_id,
        phase=phase,
        attack=attack or Attack.SYN_SCAN,
        rule="made-up",
        technique=(attack or Attack.SYN_SCAN).value.technique,
        basis=basis,
        shape_suffices=basis == "shape",
        reason="made up",
        origin="sensor",
        model_version=0,
        raised=time.time(),
        first=first,
        last=last,
        victim=victim,
        network="",
        port=None,
        proto="TCP",
        top_sources=(SOURCE,) if victim else (),
        sources=1,
        totals=Totals(len(samples), len(samples), 1, 0, 1, 0),
        samples=samples,
    )
    return made, to_eve(made, "station")


def record(state_dir, *alerts, settings=None):
    with History(state_dir, settings or HistorySettings()) as history:
        for each in alerts:
            history.record(*each)
