"""A generated station: ordinary traffic, with an attack of every class going on in it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fl5g_replay.generated.traffic import Traffic, generate, hosts, in_time_order
from fl5g_shared.flows import Flows
from fl5g_shared.vocabulary import Proto

FLOWS_A_SECOND = 1000
SUBSCRIBERS, SUBSCRIBER_COUNT = "10.45.0.0/16", 2000
SERVERS, SERVER_COUNT = "198.18.0.0/15", 100_000
SPOOFED = "100.64.0.0/10"
PORTS = {Proto.TCP: (443, 443, 443, 80, 5223), Proto.UDP: (443, 53, 53, 3478)}

ATTACKS: dict[str, dict[str, Any]] = {
    "SYNScan": {"source": "10.46.0.11", "sport": 52144, "dport": (1, 10_000)},
    "UDPFlood": {"source": "10.46.0.12", "dport": 5060},
    "TCPConnectScan": {"source": "10.46.0.13", "dport": (1, 10_000)},
    "HTTPFlood": {"source": "10.46.0.14"},
    "UDPScan": {"source": "10.46.0.15", "sport": 41873, "dport": (1, 10_000)},
    "SYNFlood": {"source": SPOOFED, "sources": 4_000_000, "dport": 443},
    "SlowrateDoS": {"source": "10.46.0.17"},
    "ICMPFlood": {"source": "10.46.0.18", "dport": 1},
}


def station_stream(rng: np.random.Generator, size: int) -> Flows:
    """`size` labelled flows in time order, half of them ordinary. From 8,000 on, every attack alerts."""
    seconds, each = size / FLOWS_A_SECOND, size // (2 * len(ATTACKS))
    parts = [ordinary_stream(rng, size - each * len(ATTACKS), seconds)]
    for number, (label, ends) in enumerate(ATTACKS.items() if each else ()):
        start, victim = seconds / 2 * number / (len(ATTACKS) - 1), f"192.0.2.{10 * (number + 1)}"
        attack = Traffic(target=victim, flows=each, seconds=seconds / 2, start=start, label=label, **ends)
        parts.append(generate(attack, rng))
    return in_time_order(parts)


def ordinary_stream(rng: np.random.Generator, size: int, seconds: float) -> Flows:
    """Subscribers' ordinary flows in time order. Those that are answered favour a few popular servers."""
    flows = generate(Traffic(SUBSCRIBERS, SERVERS, size, seconds, sources=SUBSCRIBER_COUNT), rng)
    for proto, ports in PORTS.items():
        flows["Dport"][flows.proto == proto] = rng.choice(ports, np.count_nonzero(flows.proto == proto))
    by_popularity = np.exp(rng.uniform(0, math.log(SERVER_COUNT), size)).astype(np.int64)
    servers = np.where(flows["DstPkts"] > 0, by_popularity, rng.integers(SERVER_COUNT, size=size))
    return replace(flows, dst=hosts(SERVERS, servers))
