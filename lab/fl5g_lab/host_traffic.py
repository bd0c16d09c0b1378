"""Generated traffic for the host model: attacks over wide ranges, and innocent traffic that is like them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fl5g_replay.scenarios.traffic import Traffic, generate, in_time_order
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Proto

ONE, MANY, VICTIM, SUBNET = "198.51.100.66", "100.64.0.0/10", "203.0.113.7", "203.0.113.0/24"
MOST_FLOWS = 1500


class Draw:
    """Random choices, and traffic made of them."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng

    def between(self, low: float, high: float) -> float:
        """As likely in each doubling."""
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def count(self, low: float, high: float) -> int:
        return round(self.between(low, high))

    def pick(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def traffic(self, rates: Sequence[float], jitter: float = 0, /, **keys: Any) -> Flows:
        """At a rate in this range, steady or random, with sizes that vary by so many doublings."""
        rate = self.between(*rates)
        flows = keys.pop("flows", min(max(round(rate * self.between(15, 200)), 60), MOST_FLOWS))
        traffic = Traffic(**{"source": ONE, "target": VICTIM, **keys}, flows=flows, seconds=flows / rate)
        made = generate(traffic, self.rng)
        if traffic.records == 1 and self.pick(False, True):
            steady = np.linspace(made["StartTime"][0], made["StartTime"][-1], flows)
            made["StartTime"][:] += self.pick(1, 0.97, 0.8) * (steady - made["StartTime"])
        for end in "Src", "Dst":
            size = np.exp2(self.rng.normal(0, jitter, len(made)))
            packets = np.round(made[f"{end}Pkts"] * np.maximum(size, 0.6) ** (made.proto == Proto.TCP))
            made[f"{end}Bytes"][:] = np.round(np.maximum(made[f"{end}Bytes"] * size, 42 * packets))
            made[f"{end}Pkts"][:] = packets
        return made

    def sources(self) -> dict[str, Any]:
        return dict(self.pick({}, {}, {"source": MANY, "sources": self.count(4, 2000)}))


def _tcp(
    d: Draw, sent: tuple[float, float], received: tuple[float, float], state: str = ""
) -> dict[str, Any]:
    closing = state or d.pick("FIN", "FIN", "RST", "CON")
    return {
        "state": closing,
        "handshake": True,
        "sent": sent,
        "received": received,
        "lasting": d.between(0.003, 2),
    }


def _http_flood(d: Draw) -> Flows:
    """Whole requests, and requests that a swamped server only acknowledges."""
    request = d.between(80, 700)
    served = _tcp(d, (6, 66 + request / 6), (packets := d.count(4, 12), d.between(100, 1200)))
    swamped = _tcp(d, (3, 60 + request / 3), (2, d.pick(60, 70)), "CON")
    unheard = {"state": "REQ", "sent": (1, d.pick(66, 74))}
    kinds = d.pick(
        [served], [swamped, served], [swamped, _tcp(d, (packets, 90), (3, 60), "RST")], [swamped, unheard]
    )
    port = d.pick(80, 80, 443, 8080)
    return in_time_order([d.traffic((16, 300), d.pick(0, 0.03, 0.15), dport=port, **kind) for kind in kinds])


def _syn_flood(d: Draw) -> Flows:
    answers = {"REQ": (0, 0), "ACC": (d.pick(1, 3), 58), "RST": (1, 54)}
    state, port = d.pick(*answers), d.pick(80, 443, 22, d.count(20, 9000))
    return d.traffic(
        (7, 500),
        state=state,
        sent=(1, d.pick(54, 58, 60)),
        received=answers[state],
        dport=port,
        **d.sources(),
    )


def _udp_flood(d: Draw) -> Flows:
    size, port = d.pick(42, 42, 60, d.count(42, 1400)), d.pick(80, d.count(1024, 65_000))
    answer = (
        {"state": "CON", "received": (1, d.count(42, 120))}
        if size == 42 and d.pick(0, 1)
        else {"state": "INT"}
    )
    keys = {"proto": "UDP", "sent": (1, size), "dport": port, "lasting": d.between(1e-4, 0.05), **answer}
    return d.traffic((7, 500), **keys, **d.sources())


def _icmp_flood(d: Draw) -> Flows:
    ping = (1, d.pick(42, 42, 60, d.count(200, 1500)))
    keys = {"sent": ping, "received": d.pick(ping, (0, 0)), "lasting": d.between(1e-5, 0.05), **d.sources()}
    return d.traffic((7, 500), proto="ICMP", state="ECO", dport=1, **keys)


def _slow_rate(d: Draw) -> Flows:
    held = _tcp(d, (d.pick(1, 1, 2, 3), d.between(67, 110)), (d.pick(1, 2), d.pick(54, 66)), "CON")
    keys = {"flows": d.count(40, 300), "records": 5, "every": d.between(5, 30), "dport": d.pick(80, 443)}
    return d.traffic((5, 500), d.pick(0, 0.05), **held, **keys)


def _connection_hoard(d: Draw) -> Flows:
    """Hundreds of connections at once, which say hello or begin a request, and stay open."""
    if d.pick(False, True):
        begun = _tcp(d, (d.count(3, 6), d.between(70, 160)), (d.count(2, 4), d.between(56, 72)), "CON")
        return d.traffic(
            (15, 3000), d.pick(0, 0.05), flows=d.count(100, 1000), dport=d.pick(80, 443), **begun
        )
    hello = _tcp(d, (d.count(3, 6), d.between(68, 90)), (d.count(3, 5), d.between(62, 75)), "CON")
    return d.traffic((150, 3000), 0, flows=d.count(300, 1200), dport=d.count(1024, 9000), **hello)


def _scan(d: Draw, **targets: Any) -> Flows:
    probe = d.pick(
        {"state": "REQ", "sent": (1, d.pick(54, 58, 60))},
        {"state": "RST", "sent": (1, 58), "received": (1, 54)},
        {"state": d.pick("CON", "FIN"), "sent": (1, 54)},
        {"state": "INT", "proto": "UDP", "sent": (1, d.pick(42, 60))},
    )
    return d.traffic((0.3, 1000), sport=d.pick(52144, (32768, 60999)), **probe, **targets)


def _guessing(d: Draw) -> Flows:
    session = _tcp(d, (d.count(10, 25), d.between(100, 200)), (d.count(8, 20), d.between(150, 300)))
    return d.traffic((0.5, 10), 0.02, dport=22, **{**session, "lasting": d.between(1, 8)})


def _polling(d: Draw) -> Flows:
    small = _tcp(d, (5, d.between(66, 80)), (d.count(3, 5), d.between(66, 90)), "FIN")
    larger = _tcp(d, (d.count(5, 15), d.between(80, 300)), (d.count(4, 20), d.between(100, 1200)), "FIN")
    kind, fastest = d.pick((small, 40), (larger, 10))
    hosts = d.pick({}, {}, {"target": SUBNET, "targets": d.count(4, 250)})
    return d.traffic(
        (0.2, fastest), d.pick(0, 0.05), dport=d.pick(80, 443, 502, d.count(1024, 30_000)), **kind, **hosts
    )


def _browsing(d: Draw) -> Flows:
    """Varied connections: from a NAT gateway, to a popular server, or from one client to many."""
    pages = _tcp(d, (d.count(6, 30), d.between(100, 400)), (d.count(6, 60), d.between(400, 1400)))
    hosts = d.pick(
        {}, {"source": MANY, "sources": d.count(8, 3000)}, {"target": MANY, "targets": d.count(8, 500)}
    )
    jitter = d.between(0.5, 2) if not hosts else d.pick(0, d.between(0.1, 2))
    return d.traffic((0.5, 400 if hosts else 45), jitter, dport=d.pick(80, 443), **pages, **hosts)


def _queries(d: Draw) -> Flows:
    hosts = d.pick({}, d.sources(), {"target": MANY, "targets": d.count(8, 500)})
    answer = d.pick(*[{"state": "CON", "received": (1, d.between(70, 500))}] * 3, {"state": "INT"})
    rates, port = (0.3, 300 if "received" in answer else 5), d.pick(53, 53, 123, 161, d.count(1024, 30_000))
    return d.traffic(
        rates, d.pick(0, 0.3), proto="UDP", sent=(1, d.between(65, 250)), dport=port, **answer, **hosts
    )


def _reports(d: Draw) -> Flows:
    """Logs, metrics, and queries whose answers take another route."""
    keys = {
        "sent": (d.pick(1, 1, 2), d.between(65, 600)),
        "dport": d.pick(53, 123, 514, 8125, d.count(1024, 30_000)),
    }
    return d.traffic((1, 40), d.between(0.05, 0.5), proto="UDP", state="INT", **keys, **d.sources())


def _retries(d: Draw) -> Flows:
    answer = d.pick(
        {"state": "REQ", "sent": (d.count(1, 5), 74), "lasting": 3},
        {"state": "RST", "sent": (1, 74), "received": (1, 54)},
    )
    clients = d.pick(1, d.count(4, 500))
    if clients == 1 and d.pick(False, True):  # a burst, as when a route is lost
        return d.traffic((5, 300), flows=d.count(40, 200), dport=d.pick(80, 443, 53), **answer)
    rates = (0.1 * clients, max(1.5 * clients, 12))
    return d.traffic(
        rates, source=MANY, sources=clients, dport=d.pick(80, 443, d.count(1024, 30_000)), **answer
    )


def _backscatter(d: Draw) -> Flows:
    """What a victim answers, where that is a flow of its own."""
    answer = d.pick({"state": "ACC"}, {"state": "RST"}, {"state": "ERROR", "proto": "ICMP"})
    keys = {"target": MANY, "targets": d.count(8, 3000), "dport": d.pick(1234, (1024, 65_535)), "sport": 80}
    return d.traffic((1, 500), sent=(1, d.count(54, 70)), **answer, **keys)


def _pings(d: Draw) -> Flows:
    ping, hosts = (
        (1, d.pick(74, 98, 98, d.count(60, 1400))),
        d.pick({}, {"target": SUBNET, "targets": d.count(4, 20)}),
    )
    return d.traffic(
        (0.3, 5), proto="ICMP", state="ECO", dport=1, sent=ping, received=d.pick(ping, ping, (0, 0)), **hosts
    )


def _streams(d: Draw) -> Flows:
    """One direction of media, QUIC or logs."""
    flows, port = d.count(1, 60), d.pick(443, 514, 2152, d.count(1024, 65_000))
    packets, size = d.count(3, 20_000 / flows), d.between(70 if port == 443 else 130, 1400)
    keys = {
        "flows": flows,
        "records": 24,
        "source": MANY,
        "sources": d.pick(1, flows),
        "dport": port,
        "lasting": 5,
    }
    return d.traffic((0.2, 20), d.pick(0, 0.3), proto="UDP", state="INT", sent=(packets, size), **keys)


def _keep_alives(d: Draw) -> Flows:
    flows, idle = (
        d.count(3, 500),
        _tcp(d, (d.pick(1, 2), d.between(54, 130)), (d.pick(1, 2), d.pick(54, 66, 100)), "CON"),
    )
    keys = {
        "flows": flows,
        "records": 8,
        "every": d.between(5, 60),
        "sources": max(flows // d.count(1, 2), 1) if flows > 25 else 1,
    }
    return d.traffic((0.3, 50), d.pick(0, 0.1), source=MANY, dport=d.pick(443, 1883, 5223), **idle, **keys)


# Each family's class, and what makes one instance of it.
FAMILIES: dict[str, tuple[str, Callable[[Draw], Flows]]] = {
    "HTTP flood": ("HTTPFlood", _http_flood),
    "SYN flood": ("SYNFlood", _syn_flood),
    "UDP flood": ("UDPFlood", _udp_flood),
    "ICMP flood": ("ICMPFlood", _icmp_flood),
    "slow-rate attack": ("SlowrateDoS", _slow_rate),
    "connection hoarding": ("SlowrateDoS", _connection_hoard),
    "password guessing": ("HTTPFlood", _guessing),
    "port scan": ("SYNScan", lambda d: _scan(d, dport=(1, d.pick(1000, 10_000)))),
    "host sweep": (
        "SYNScan",
        lambda d: _scan(d, target=d.pick(SUBNET, MANY), targets=250, dport=d.count(20, 9000), flows=250),
    ),
    "polling": ("Benign", _polling),
    "browsing": ("Benign", _browsing),
    "queries": ("Benign", _queries),
    "reports": ("Benign", _reports),
    "retries": ("Benign", _retries),
    "backscatter": ("Benign", _backscatter),
    "pings": ("Benign", _pings),
    "streams": ("Benign", _streams),
    "keep-alives": ("Benign", _keep_alives),
}
