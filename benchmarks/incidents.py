"""Detection: what it finds in real and generated traffic and under load, and what it costs the stream."""

import argparse
import resource
import time
from pathlib import Path

import numpy as np

from benchmarks.measuring import report
from benchmarks.workloads import mixed, spoofed
from fl5g_replay.scenarios.station import background_traffic
from fl5g_shared.flows.reader import load_flows
from fl5g_shared.model.model import Verdicts
from fl5g_shared.service import runtime
from tests.agent.detection import loads
from tests.agent.incidents import staging
from tests.agent.incidents.staging import RECORDED, SCENARIOS, incidents, inside, model, new_stage

SUBSCRIBERS = 2000
SEEDS = 10
ROWS = 1_000_000


def under_load():
    for target in loads.FLOOD_TARGETS:
        report(
            f"slow scans beside 10,000 SYNs a second to {target}",
            f"{loads.scans_found(target, 10_000, 600)} of 50",
        )
    engine, count = new_stage(), 0
    for flows in loads.spoofed_flood(loads.FLOOD_TARGETS[2], 10_000, 10_000):
        staging.feed(engine, flows, staging.called(flows, 0))
        if (count := count + len(flows)) in (10**6, 10**7, 10**8):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            report(f"peak memory after {count:,} new sources and hosts", f"{peak} MiB")


def quality(data):
    captures = staging.ordinary_captures(data)
    for seconds in (3600, 300):
        crowds = (
            background_traffic(captures, np.random.default_rng(seed), SUBSCRIBERS, seconds)
            for seed in range(SEEDS)
        )
        flows, found = np.sum([(len(each), len(incidents(each))) for each in crowds], axis=0)
        report(f"{SEEDS} crowds in {seconds} s, {flows:,} flows", f"{found} incidents")
    alike = (background_traffic([each], np.random.default_rng(0), 500, 300) for each in captures)
    report(
        "500 subscribers who all play one capture in 300 s",
        f"{sum(len(incidents(e)) for e in alike)} incidents",
    )

    busy = background_traffic(captures, np.random.default_rng(0), SUBSCRIBERS, 300)
    for name in RECORDED:
        attack = load_flows([data / f"flows/attacks/{name}.csv"])
        for place, flows in (("alone", attack), ("in a crowd", inside(busy, attack))):
            found = [f"{alert.attack.value.title} on {alert.victim}" for alert in incidents(flows)]
            report(f"{name}, {place}", "; ".join(found))
    generated(busy)


def generated(busy):
    wrong = []
    for name, scenario in SCENARIOS.items():
        for seed in range(3):
            found = incidents(inside(busy, staging.scenario(name, seed)))
            if sorted(each.attack.value.title for each in found) != sorted(
                e.signature for e in scenario.expect
            ):
                wrong.append(f"{name} (seed {seed})")
    report(
        f"{len(SCENARIOS)} generated scenarios in a crowd, 3 seeds", f"wrong: {', '.join(wrong) or 'none'}"
    )


def speed():
    for name, flows in (
        ("half ordinary, half attack", mixed(ROWS)),
        ("a million spoofed sources", spoofed(ROWS)),
    ):
        began = time.thread_time()
        verdicts = model().classify(flows)
        classifying = (time.thread_time() - began) / ROWS
        for size in (16_000, 1000, 5):
            costs = _costs(flows, verdicts, size)
            figure = f"{costs.mean() / size * 1e6:.2f} us a row"
            report(f"{name}, {size:,} rows a call", figure, costs.mean() / size / classifying, "the model")
            median, high, most = np.percentile(costs, [50, 99, 100]) * 1e3
            report("  a call: median, 99th percentile, most", f"{median:.2f}, {high:.2f}, {most:.2f} ms")


def _costs(flows, verdicts, size):
    """The processor time of each call."""
    stage, costs = new_stage(), []
    for start in range(0, min(len(flows), 4000 * size) - size + 1, size):
        rows = np.arange(start, start + size)
        batch = flows.take(rows), Verdicts(*(each[rows] for each in verdicts))
        began = time.thread_time()
        stage.observe(*batch, "benchmark", 0, 0)
        costs.append(time.thread_time() - began)
    return np.array(costs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="measure detection on this folder of real data, not speed")
    parser.add_argument("--load", action="store_true", help="measure scans and memory beside a flood")
    arguments = parser.parse_args()
    runtime.tune_runtime()
    if arguments.data:
        quality(arguments.data)
    elif arguments.load:
        under_load()
    else:
        speed()
