"""Traffic described by a few numbers, and turned into flows with addresses, ports and times."""

import ipaddress
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl5g_shared.cli.config import Settings
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import CLASSES, Cause, Proto, State
from fl5g_shared.training.synthetic import RandomColumns, synthetic_class

START = 1_767_225_600.0  # 2026-01-01T00:00:00Z
EPHEMERAL = (32768, 60999)
ECHO_REQUEST = 8  # what Argus prints as a ping's source port
MAX_HOSTS = 1 << 24
SCENARIO_FILES = ("floods.toml", "scans.toml", "connections.toml", "benign.toml")

Ports = int | tuple[int, int]


class Traffic(Settings, frozen=True):
    """`flows` flows that start at random within `seconds`, each reported `records` times, `every` seconds."""

    source: str  # an address, or a subnet to take `sources` addresses from
    target: str
    flows: int
    seconds: float
    sources: int = 1
    targets: int = 1
    sport: Ports = EPHEMERAL  # a range is gone through in random order
    dport: Ports = 80
    start: float = 0
    records: int = 1
    every: float = 5
    label: str = "Benign"
    # Without `state`, the records are synthetic flows of the label's class, and the keys below do not apply.
    state: str | None = None
    proto: str = "TCP"
    sent: tuple[float, float] = (1, 60)  # packets, and their mean size
    received: tuple[float, float] = (0, 0)
    lasting: float = 0.05
    handshake: bool = False
    window: int = 64240  # the source's, for TCP


class Expected(Settings, frozen=True):
    signature: str
    victim: str  # an address, or the subnet that it must be in


class Scenario(Settings, frozen=True):
    """Generated traffic, with the incidents that it should raise."""

    traffic: tuple[Traffic, ...]
    expect: tuple[Expected, ...] = ()

    def flows(self, rng: np.random.Generator) -> Flows:
        return in_time_order([generate(traffic, rng) for traffic in self.traffic])


def load_scenarios() -> dict[str, Scenario]:
    text = "\n".join((Path(__file__).parent / name).read_text() for name in SCENARIO_FILES)
    return msgspec.toml.decode(text, type=dict[str, Scenario])


def generate(traffic: Traffic, rng: np.random.Generator) -> Flows:
    """Labelled flows, in no particular order."""
    count, repeats = traffic.flows, traffic.records
    flow, record = np.divmod(np.arange(count * repeats), repeats)
    flows = _records(traffic, RandomColumns(rng, count * repeats))
    flows.cause[record > 0] = Cause.STATUS
    starts = START + traffic.start + np.sort(rng.uniform(0, traffic.seconds, count))
    flows["StartTime"][:] = np.round(starts[flow] + record * traffic.every, 6)
    for name, ports in (("Sport", traffic.sport), ("Dport", traffic.dport)):
        low, high = (ports, ports) if isinstance(ports, int) else ports
        flows[name][:] = low + _shuffled(rng, high - low + 1, count)[flow]
    flows["Sport"][(flows.proto == Proto.ICMP) & (flows.state == State.ECO)] = ECHO_REQUEST
    for name in ("Sport", "Dport"):
        flows[name][np.isin(flows.proto, (Proto.OTHER, Proto.SCTP))] = np.nan
    src = hosts(traffic.source, _shuffled(rng, traffic.sources, count)[flow])
    return replace(flows, src=src, dst=hosts(traffic.target, _shuffled(rng, traffic.targets, count)[flow]))


def hosts(network: str, numbers: NDArray[np.int64]) -> pa.StringArray:
    """The hosts of a subnet by number, from 0. A single address is its own only host."""
    subnet = ipaddress.ip_network(network)
    numbers = (numbers + 1) % min(subnet.num_addresses, MAX_HOSTS)
    if subnet.version == 6:
        distinct, places = np.unique(numbers, return_inverse=True)
        return pa.array([str(subnet[number]) for number in distinct.tolist()], pa.string()).take(places)
    numbers = numbers + int(subnet.network_address)
    octets = (pa.array(numbers >> shift & 0xFF).cast(pa.string()) for shift in (24, 16, 8, 0))
    return pc.binary_join_element_wise(*octets, ".")


def in_time_order(parts: Sequence[Flows]) -> Flows:
    flows = Flows.concat(parts)
    return flows.take(np.argsort(flows["StartTime"], kind="stable"))


def _shuffled(rng: np.random.Generator, choices: int, count: int) -> NDArray[np.int64]:
    """Numbers below `choices`, none of them twice until all have been used."""
    return np.resize(rng.choice(choices, min(choices, count), replace=False), count)


def _records(traffic: Traffic, columns: RandomColumns) -> Flows:
    if traffic.state is None:
        return synthetic_class(traffic.label, columns.rng, columns.size)
    proto, answered = Proto[traffic.proto], traffic.received[0] > 0
    path = {"sTtl": columns.pick(64), "dTtl": columns.pick(54 if answered else np.nan)}
    if proto == Proto.TCP:
        path |= {"SrcWin": columns.pick(traffic.window), "DstWin": columns.pick(65160)}
    if traffic.handshake:
        path |= {"SynAck": columns.spread(0.01, 0.08), "AckDat": columns.spread(0.0001, 0.03)}
    lasting = traffic.lasting * columns.even(0.9, 1)
    state = State[traffic.state]
    flows = columns.record(proto, state, traffic.sent, traffic.received, first=True, lasting=lasting, **path)
    return flows.labelled(CLASSES.index(traffic.label))
