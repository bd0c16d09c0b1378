"""The end of `fl5g demo --console`: generated traffic, with an attack now and then, until it is stopped."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from fl5g_lab.demo import COORDINATOR, DemoFleet, EventLog
from fl5g_replay.scenarios.station import ATTACKS, benign_stream
from fl5g_replay.scenarios.traffic import START, Traffic, generate, in_time_order
from fl5g_replay.sender import FlowSender
from fl5g_shared import wire
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import UNLABELLED

ORIGIN = "generated"
ORDINARY_FLOWS = 100  # a second
ATTACK_FLOWS, ATTACK_SECONDS, ATTACK_EVERY = 3000, 10, 40
EVERYWHERE_EVERY = 3  # attacks


def traffic(rng: np.random.Generator, stations: int) -> Iterator[list[Flows]]:
    """For each second, each station's flows, with times from START to a second later.

    The stations take turns to be attacked, and some attacks reach them all.
    """
    for number, (label, ends) in enumerate(itertools.cycle(ATTACKS.items())):
        victims = range(stations) if number % EVERYWHERE_EVERY == 0 else [number % stations]
        target = f"203.0.113.{1 + number % 250}"
        attack = generate(
            Traffic(target=target, flows=ATTACK_FLOWS, seconds=ATTACK_SECONDS, label=label, **ends), rng
        )
        for second in range(ATTACK_EVERY):
            part = attack.take(np.flatnonzero(np.floor(attack["StartTime"] - START) == second))
            part["StartTime"][:] -= second
            ordinary = [benign_stream(rng, ORDINARY_FLOWS, 1) for _ in range(stations)]
            yield [
                (in_time_order([flows, part]) if station in victims else flows).labelled(UNLABELLED)
                for station, flows in enumerate(ordinary)
            ]


def keep_running(fleet: DemoFleet, names: Sequence[str], events: EventLog) -> None:
    with ExitStack() as stack:
        senders = [
            stack.enter_context(FlowSender(wire.flows_endpoint(fleet.folder / name), None)) for name in names
        ]
        for batches in traffic(np.random.default_rng(0), len(names)):
            began = time.time()
            for name, sender, flows in zip(names, senders, batches, strict=True):
                flows["StartTime"][:] += began - 1 - START
                while not sender.ready(1):
                    fleet.check()
                sender.send(flows, ORIGIN)
                events.log_new_alerts(name, fleet.output(name))
            events.log_rounds(fleet.status(COORDINATOR))
            time.sleep(np.clip(began + 1 - time.time(), 0, 1))
