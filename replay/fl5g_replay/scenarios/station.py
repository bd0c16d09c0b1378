"""A station's generated traffic: its subscribers' benign flows, with or without attacks among them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl5g_replay.scenarios.traffic import START, Traffic, generate, hosts, in_time_order
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Proto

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
    """`size` labelled flows in time order, half of them benign. From 8,000 on, every attack alerts."""
    seconds, each = size / FLOWS_A_SECOND, size // (2 * len(ATTACKS))
    parts = [benign_stream(rng, size - each * len(ATTACKS), seconds)]
    for number, (label, ends) in enumerate(ATTACKS.items() if each else ()):
        start, victim = seconds / 2 * number / (len(ATTACKS) - 1), f"192.0.2.{10 * (number + 1)}"
        attack = Traffic(target=victim, flows=each, seconds=seconds / 2, start=start, label=label, **ends)
        parts.append(generate(attack, rng))
    return in_time_order(parts)


def benign_stream(rng: np.random.Generator, size: int, seconds: float) -> Flows:
    """Subscribers' benign flows in time order. Those that are answered favour a few popular servers."""
    flows = generate(Traffic(SUBSCRIBERS, SERVERS, size, seconds, sources=SUBSCRIBER_COUNT), rng)
    for proto, ports in PORTS.items():
        flows["Dport"][flows.proto == proto] = rng.choice(ports, np.count_nonzero(flows.proto == proto))
    by_popularity = np.exp(rng.uniform(0, math.log(SERVER_COUNT), size)).astype(np.int64)
    servers = np.where(flows["DstPkts"] > 0, by_popularity, rng.integers(SERVER_COUNT, size=size))
    return replace(flows, dst=hosts(SERVERS, servers))


def background_traffic(
    captures: Sequence[Flows], rng: np.random.Generator, subscribers: int, seconds: float
) -> Flows:
    """Many subscribers, each playing a capture of one from a random moment, under its own address.

    Only the capture's busiest address is replaced, so all who play it share its servers, its resolver and its
    dead addresses. What would come after `seconds` wraps round to the start, so no flow is left out.
    """
    chosen = rng.integers(len(captures), size=subscribers)
    parts = []
    for number, capture in enumerate(captures):
        players = np.flatnonzero(chosen == number)
        flows = capture.take(np.tile(np.arange(len(capture)), len(players)))
        begins = rng.uniform(0, seconds, len(players)).repeat(len(capture))
        elapsed = flows["StartTime"] - capture["StartTime"].min()
        flows["StartTime"][:] = np.round(START + (begins + elapsed) % seconds, 6)
        own, _ = Counter(capture.src.to_pylist() + capture.dst.to_pylist()).most_common(1)[0]
        theirs = hosts(SUBSCRIBERS, players.repeat(len(capture)))
        src, dst = (pc.if_else(pc.equal(end, pa.scalar(own)), theirs, end) for end in (flows.src, flows.dst))
        parts.append(replace(flows, src=src, dst=dst))
    return in_time_order(parts)
