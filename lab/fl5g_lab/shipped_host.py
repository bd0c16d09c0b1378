"""Rebuilds the built-in host model and its rehearsal windows: `python -m fl5g_lab.shipped_host DATA`.

It learns from generated traffic, and from the ordinary captures in DATA whose licence allows it, alone and as
crowds. It never sees a recorded attack, nor the ordinary families that have no such licence.
"""

import argparse
import csv
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fl5g_agent.detection.clock import CLOCK
from fl5g_agent.detection.flags import Flagger
from fl5g_agent.detection.windows import Windows
from fl5g_lab.connections import whole_connections
from fl5g_lab.host_traffic import FAMILIES, Draw
from fl5g_replay.scenarios.station import background_traffic, benign_stream
from fl5g_replay.scenarios.traffic import in_time_order, load_scenarios
from fl5g_shared.files import write_atomically
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import load_flows
from fl5g_shared.flows.schema import BENIGN, CLASSES, Missing
from fl5g_shared.model import host
from fl5g_shared.model.features import Matrix
from fl5g_shared.model.model import DEFAULT_MODEL, TOO_LITTLE, Model
from fl5g_shared.model.weights import initial_weights
from fl5g_shared.training.export import export_host
from fl5g_shared.training.hiding import FORMATS, Hidden, hide
from fl5g_shared.training.network import fit
from fl5g_shared.training.teaching import BUILT_IN, LEAST_FLOWS, varied

LICENCES = ("MIT", "LGPL-3.0")
INSTANCES, MOST_IN_FAMILY = 160, 2500
ROWS, ORDINARY_SHARE = 600_000, 0.75
PIECE = 4096
OTHER_FORMAT_SHARE = 0.3  # of the traffic is also learnt as another tool would record it

_FORMATS = (*FORMATS.values(), Hidden(TOO_LITTLE | Missing.TTL | Missing.WINDOW, False))
_FLOWS = host.HOST_FEATURES.index("flows")


class Windowing:
    def __init__(self) -> None:
        self._model, self._flagger, self._windows = Model.load(DEFAULT_MODEL), Flagger(), Windows(PIECE)
        self._salt, self._time = 0, 0.0

    def __call__(self, flows: Flows) -> Matrix:
        clock, parts = np.zeros(1, CLOCK), [np.zeros((0, len(host.HOST_FEATURES)), np.float32)]
        self._salt += 1
        for piece in flows.pieces(PIECE):
            verdicts = self._model.classify(piece).classes
            records = self._flagger.records(piece, verdicts, self._salt, clock)
            parts.append(self._windows.add(records, verdicts, self._time)["window"]["x"].copy())
        self._time += clock["now"][0] + 1000
        return np.concatenate(parts)


def _traffic(data: Path, rng: np.random.Generator) -> Iterator[tuple[str, str, Flows]]:
    """Its family, its class, and its flows."""
    for family, (name, make) in FAMILIES.items():
        for _ in range(INSTANCES):
            yield family, name, in_time_order([make(Draw(rng))])
    for scenario in load_scenarios().values():
        if not scenario.expect:
            yield "look-alikes", "Benign", scenario.flows(rng)
    for size, seconds in (20_000, 600), (50_000, 30), (20_000, 60):
        yield "generated station", "Benign", benign_stream(rng, size, seconds)
    with (data / "recorded/manifest.csv").open() as manifest:
        for row in csv.DictReader(manifest):
            if row["role"] in ("ordinary", "session") and row["licence"] in LICENCES:
                yield "captures", "Benign", load_flows([data / "recorded" / row["file"]])
    captures = [load_flows([path]) for path in sorted((data / "flows/benign").glob("*.csv"))]
    for capture in captures:
        yield "captures", "Benign", capture
    for subscribers, seconds in (
        (50, 3600),
        (500, 600),
        (2000, 3600),
        (3000, 3600),
        (2000, 300),
        (10_000, 120),
    ):
        yield f"crowd of {subscribers}", "Benign", background_traffic(captures, rng, subscribers, seconds)


def rebuild(data: Path, seed: int) -> None:
    start = initial_weights(len(host.HOST_FEATURES), seed, host.UNITS)
    rng, windowing = np.random.default_rng(seed), Windowing()
    (other,) = rng.spawn(1)
    parts: dict[tuple[str, str], list[Matrix]] = {}
    for kind, name, flows in _traffic(data, rng):
        parts.setdefault((kind, name), []).append(windowing(flows))
        if other.random() < OTHER_FORMAT_SHARE:
            hidden = _FORMATS[other.integers(len(_FORMATS))]
            parts[kind, name].append(windowing(hide(whole_connections(flows), *hidden)))
    rows = [
        rng.permutation(np.unique(np.concatenate(each).astype(np.float16), axis=0))[:MOST_IN_FAMILY]
        for each in parts.values()
    ]
    sizes = np.array([len(each) for each in rows])
    family, y = (
        np.repeat([name for name, _ in parts], sizes),
        np.repeat([CLASSES.index(name) for _, name in parts], sizes),
    )
    stored, real = io.BytesIO(), np.char.startswith(family, "crowd") | (family == "captures")
    np.savez_compressed(stored, x=np.concatenate(rows), y=y.astype(np.int8), family=family, real=real)
    write_atomically(BUILT_IN, stored.getvalue(), 0o644)

    x = np.concatenate(rows).astype(np.float32)
    # Password guessing has no class. It is there so that no station learns to suppress it.
    early = x[:, _FLOWS] < np.log2(1 + LEAST_FLOWS) / host.LOG_UNIT
    y = np.where(early | (family == "password guessing"), BENIGN, y)
    odds = np.repeat(np.maximum(sizes, 1) ** -0.5, sizes)
    odds *= np.where(
        y == BENIGN, ORDINARY_SHARE / odds[y == BENIGN].sum(), (1 - ORDINARY_SHARE) / odds[y != BENIGN].sum()
    )
    drawn = rng.choice(len(x), ROWS, p=odds)
    weights = fit(
        start,
        host.SCALING,
        varied(x[drawn], rng, 0.7),
        y[drawn],
        epochs=2,
        seed=seed,
        anneal=True,
        learning_rate=4e-3,
    )
    write_atomically(host.DEFAULT_HOST_MODEL, export_host(host.HostParameters(weights)), 0o644)
    alerts = host.attack_probability(host.HostParameters(weights).probabilities(x)) >= host.THRESHOLD
    for name, _ in parts:
        print(f"{name:22}{np.sum(family == name):6,} windows, {alerts[family == name].mean():7.2%} alert")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    rebuild(**vars(parser.parse_args()))
