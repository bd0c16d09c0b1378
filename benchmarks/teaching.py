"""What one labelled example teaches the host model. All traffic but the crowd's is generated."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from fl5g_lab.shipped_host import Windowing
from fl5g_replay.scenarios.station import background_traffic
from fl5g_replay.scenarios.traffic import Traffic, generate, in_time_order
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model.host import HARMLESS, HostModel, HostParameters
from fl5g_shared.training import teaching
from fl5g_shared.training.dataset import Examples
from fl5g_shared.training.export import export_host
from tests.agent.incidents import staging

FRESH, ROUNDS = 7, 3
_TCP = {"state": "FIN", "handshake": True}
_UDP = {"proto": "UDP", "state": "CON"}
_PING = {"proto": "ICMP", "state": "ECO"}
# The class, flows and seconds of attacks that neither a rule nor the shipped model finds.
ATTACKS = {
    "like HTTP requests": ("HTTPFlood", 100, 15, {**_TCP, "sent": (6, 140), "received": (6, 900)}),
    "large pings": ("ICMPFlood", 120, 30, {**_PING, "sent": (1, 1042), "received": (1, 1042)}),
    "large DNS answers": ("UDPFlood", 150, 30, {**_UDP, "sent": (1, 85), "received": (3, 1400), "dport": 53}),
    "SIP requests": ("UDPFlood", 80, 40, {**_UDP, "sent": (2, 520), "received": (2, 430), "dport": 5060}),
    "long uploads": ("SlowrateDoS", 60, 60, {**_TCP, "sent": (40, 90), "received": (38, 66), "lasting": 4}),
}


def attack(name: str, rng: np.random.Generator, spread: float = 0.2) -> Flows:
    _, flows, seconds, keys = ATTACKS[name]
    more, longer, larger = np.exp(rng.uniform(-spread, spread, 3))
    ends = (f"{net}.{rng.integers(256)}.{rng.integers(1, 250)}" for net in ("100.70", "198.18"))
    traffic = Traffic(*ends, round(flows * more), seconds * longer, **keys)
    made = in_time_order([generate(traffic, rng)])
    if traffic.sent[1] > 80:
        made["SrcBytes"][:], made["DstBytes"][:] = (
            (made["SrcBytes"] * larger).round(),
            (made["DstBytes"] * larger).round(),
        )
    return made


def monitor(rng: np.random.Generator, hosts: int = 90, period: float = 30, syn: int = 74) -> Flows:
    """It tries one port of the same hosts in each round, and a fifth of them answer."""
    source, subnet, port = (
        f"10.9.{rng.integers(256)}.5",
        f"10.{rng.integers(20, 40)}.7.0/24",
        int(rng.integers(100, 9999)),
    )
    each = {"flows": hosts, "seconds": hosts / 30, "targets": hosts, "dport": port}
    rounds = []
    for number in range(10):
        failed = generate(
            Traffic(source, subnet, **each, start=number * period, state="REQ", sent=(1, syn)), rng
        )
        served = generate(
            Traffic(source, subnet, **each, start=number * period, **_TCP, sent=(4, 68), received=(2, 70)),
            rng,
        )
        up = np.array([int(host.rsplit(".")[-1]) % 5 == 0 for host in failed.dst.to_pylist()])
        rounds += [failed.take(~up), replace(served, dst=failed.dst).take(up)]
    return in_time_order(rounds)


def taught(flows: Flows, code: int) -> HostModel:
    x, model = Windowing()(flows), HostModel.shipped().parameters
    examples = Examples(x, np.full(len(x), code, np.int8))
    examples = examples.take(teaching.teachable(examples))
    for seed in range(ROUNDS):
        if len(examples.y) and not teaching.is_right(model, examples).all():
            model = HostParameters(teaching.teach(model, examples, seed))
    if reason := teaching.rejection_reason(model):
        print(f"  refused: {reason}")
    return HostModel(export_host(model))


def alerts(flows: Flows, model: HostModel) -> int:
    engine = staging.new_stage()
    engine.decisions.model = model
    return len(staging.in_phase("close", staging.feed(engine, flows) + engine.close_all(0)))


def report(name: str, model: HostModel, fresh: Callable[[], Flows], crowd: Flows) -> None:
    instances = [fresh() for _ in range(FRESH)]
    before, after = (sum(alerts(each, one) > 0 for each in instances) for one in (HostModel.shipped(), model))
    print(
        f"{name}: alerts on {before} of {FRESH} before and {after} after; {alerts(crowd, model)} in the crowd"
    )


def main(data: Path, seed: int) -> None:
    rng = np.random.default_rng(seed)
    crowd = background_traffic(staging.ordinary_captures(data), rng, 2000, 3600)
    for name, (class_name, *_) in ATTACKS.items():
        report(
            name,
            taught(attack(name, rng, 0), CLASSES.index(class_name)),
            lambda name=name: attack(name, rng),
            crowd,
        )
    for syn in 74, 60:
        others = lambda syn=syn: monitor(rng, int(rng.integers(50, 200)), rng.uniform(15, 120), syn)  # noqa: E731
        report(
            f"dismissed monitor, SYNs of {syn} bytes", taught(monitor(rng, syn=syn), HARMLESS), others, crowd
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=100)
    main(**vars(parser.parse_args()))
