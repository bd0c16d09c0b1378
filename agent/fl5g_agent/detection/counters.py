"""What can be counted. A rule names a counter as `scope.name_window`, such as `pair.ports_15m`."""

import re
from typing import NamedTuple

from fl5g_agent.detection import records as r

LONGEST_WINDOW = 3600
FLOWS, PACKETS, BYTES = range(3)

_NAME = re.compile(r"(\w+)\.(\w+)_([1-9]\d{0,3})([sm])")
_SCAN = r.SCANNED | r.SWEPT
_NOT_ATTEMPT = r.LATER | r.RETRY | r.STREAM | r.INVITED
_NOT_RAW = _NOT_ATTEMPT | r.CLIENT | r.MIDSTREAM
_HALF_SEEN = r.MIDSTREAM | r.STREAM
_INVITED = _HALF_SEEN | r.INVITED
_NOT_PROBE = r.REPLY | r.SCANNED
_NOT_SWEEP = r.REPLY | r.PEER | r.LOOPBACK | _SCAN
_SOURCES, _VICTIMS, _PORTS = 1 << r.SOURCE, 1 << r.VICTIM, 1 << r.PORT
_CONNECTIONS = _SOURCES | 1 << r.SOURCE_PORT


class Quantity(NamedTuple):
    sentence: str
    needs: int  # the flags of the flows that count
    lacks: int = 0
    measure: int = FLOWS
    distinct: int = 0  # the parts of a key whose different values are counted instead


QUANTITIES = {
    "flows": Quantity("Flow records of any sort", 0),
    "packets": Quantity("Packets sent, in flows of any sort", 0, 0, PACKETS),
    "bytes": Quantity("Bytes sent, in flows of any sort", 0, 0, BYTES),
    "conversations": Quantity("New flows in which both ends talked", r.CONVERSED, r.LATER),
    "failures": Quantity(
        "New flows that were unanswered, refused or left half open, and pings",
        r.FAILED,
        r.LATER | r.REPLY | r.STREAM,
    ),
    "flagged_failures": Quantity(
        "Failures that the model calls a flood", r.FAILED | r.FLAGGED, r.LATER | r.REPLY
    ),
    "flagged_pings": Quantity("Pings that the model calls a flood", r.PING | r.FLAGGED, r.LATER | r.REPLY),
    "attempts": Quantity(
        "Failures and replies that nobody asked for, less clients' retries", r.FAILED, _NOT_ATTEMPT
    ),
    "attempt_sources": Quantity("Sources of attempts", r.FAILED, _NOT_ATTEMPT, distinct=_SOURCES),
    "attempt_victims": Quantity("Hosts that got attempts", r.FAILED, _NOT_ATTEMPT, distinct=_VICTIMS),
    "raw_attempts": Quantity(
        "Attempts that no operating system or log sender would make", r.FAILED, _NOT_RAW
    ),
    "stranger_attempts": Quantity(
        "Raw attempts from sources without a conversation in 30 minutes", r.FAILED, _NOT_RAW | r.KNOWN
    ),
    "strangers": Quantity("Sources of those", r.FAILED, _NOT_RAW | r.KNOWN, distinct=_SOURCES),
    "failed_packets": Quantity(
        "Packets that led to no conversation, less TCP past its handshake, QUIC and tunnels",
        r.FAILED,
        _HALF_SEEN,
        PACKETS,
    ),
    "failed_bytes": Quantity("The bytes of those", r.FAILED, _HALF_SEEN, BYTES),
    "odd_packets": Quantity(
        "Failed packets that are not like media: small, or to a well-known port",
        r.FAILED,
        _HALF_SEEN | r.MEDIA,
        PACKETS,
    ),
    "uninvited_packets": Quantity(
        "Failed packets, less media between hosts that also converse", r.FAILED, _INVITED, PACKETS
    ),
    "uninvited_sources": Quantity("Sources of those", r.FAILED, _INVITED, distinct=_SOURCES),
    "uninvited_victims": Quantity("Hosts that got those", r.FAILED, _INVITED, distinct=_VICTIMS),
    "raw_packets": Quantity("Packets of raw attempts", r.FAILED, _NOT_RAW, PACKETS),
    "one_way_bytes": Quantity(
        "Bytes of QUIC, tunnels and speed tests that got no answer", r.FAILED | r.STREAM, 0, BYTES
    ),
    "one_way_streams": Quantity("New flows of those", r.FAILED | r.STREAM, r.LATER),
    "small_packets": Quantity(
        "Small packets of any flow without a conversation", r.FAILED | r.SMALL, 0, PACKETS
    ),
    "stranger_packets": Quantity(
        "Small TCP packets past a handshake, unanswered, from strangers",
        r.FAILED | r.SMALL | r.MIDSTREAM,
        r.KNOWN,
        PACKETS,
    ),
    "reflected_packets": Quantity("Packets of replies that nobody asked for", r.REFLECTED, 0, PACKETS),
    "reflectors": Quantity("Sources of those", r.REFLECTED, distinct=_SOURCES),
    "syn_ack_strangers": Quantity(
        "Strangers that sent a SYN-ACK that nobody asked for", r.SYN_ACK, r.KNOWN, distinct=_SOURCES
    ),
    "requests": Quantity("Small UDP packets that got small answers", r.REQUESTS, r.LOOPBACK, PACKETS),
    "empty_requests": Quantity(
        "New flows of such packets that carry no data", r.REQUESTS | r.TINY, r.LOOPBACK | r.LATER
    ),
    "control_requests": Quantity("Packets to PFCP or GTP-C", r.CONTROL, 0, PACKETS),
    "nested_packets": Quantity(
        "Packets to GTP-U, GTP-C or PFCP inside a GTP-U tunnel", r.TUNNELLED | r.CORE, 0, PACKETS
    ),
    "forged_flows": Quantity("Flows from an address that is not their uplink tunnel's own", r.FORGERY),
    "inbound_flows": Quantity("Flows to a subscriber from elsewhere", r.TO_SUBSCRIBER, r.FROM_SUBSCRIBER),
    "outbound_flows": Quantity("Flows from a subscriber to elsewhere", r.FROM_SUBSCRIBER, r.TO_SUBSCRIBER),
    "between_subscribers_flows": Quantity(
        "Flows from one subscriber to another", r.FROM_SUBSCRIBER | r.TO_SUBSCRIBER
    ),
    "busy_connections": Quantity(
        "Connections from sources that open over 1.5 a second to that service", r.SERVED | r.BUSY, r.LOOPBACK
    ),
    "alike_connections": Quantity(
        "Connections of about the size of the last, less polls of a few bytes",
        r.SERVED | r.ALIKE,
        r.TINY | r.LOOPBACK,
    ),
    "regular_connections": Quantity(
        "Connections that follow the last at a steady interval", r.SERVED | r.REGULAR
    ),
    "flagged_connections": Quantity(
        "Busy connections that the model calls an attack, less polls",
        r.SERVED | r.BUSY | r.FLAGGED,
        r.TINY | r.LOOPBACK,
    ),
    "held": Quantity(
        "Connections that stay open with next to no data", r.HELD, r.LOOPBACK, distinct=_CONNECTIONS
    ),
    "trickling": Quantity(
        "Held connections whose client sends a little, and gets no data back",
        r.HELD | r.TRICKLE,
        r.LOOPBACK,
        distinct=_CONNECTIONS,
    ),
    "trickling_sources": Quantity("Sources of those", r.HELD | r.TRICKLE, r.LOOPBACK, distinct=_SOURCES),
    "logins": Quantity(
        "Short conversations of one size with SSH, Telnet, FTP, RDP or VNC", r.LOGIN | r.ALIKE, r.LOOPBACK
    ),
    "ports": Quantity(
        "Ports that got a probe: a new flow of a few small packets",
        r.PROBE,
        _NOT_PROBE | r.TRACEROUTE,
        distinct=_PORTS,
    ),
    "low_ports": Quantity("Those below 10000", r.PROBE, _NOT_PROBE | r.HIGH_PORT, distinct=_PORTS),
    "random_probes": Quantity(
        "Source ports of raw probes to ports from 10000 up",
        r.PROBE | r.HIGH_PORT | r.FAILED,
        _NOT_PROBE | r.CLIENT,
        distinct=_CONNECTIONS,
    ),
    "probed_hosts": Quantity(
        "Hosts that got a probe, other than for DNS, and had no conversation with its source before",
        r.PROBE,
        _NOT_SWEEP | r.DNS,
        distinct=_VICTIMS,
    ),
    "missed_hosts": Quantity(
        "Hosts that got such a probe, DNS too, and did not answer or refused it",
        r.PROBE | r.FAILED,
        _NOT_SWEEP | r.REACHED,
        distinct=_VICTIMS,
    ),
    "missed_services": Quantity(
        "Those missed on ports below 10000, less what a browser sends to 80 and 443",
        r.PROBE | r.FAILED,
        _NOT_SWEEP | r.REACHED | r.WEB | r.HIGH_PORT,
        distinct=_VICTIMS,
    ),
    "reached": Quantity("New flows that were answered", r.REACHED, r.LATER),
    "attack_verdicts": Quantity(
        "Flows without addresses that the model gives one class of attack", r.ATTACK_VERDICT
    ),
    "syn_flood_verdicts": Quantity("The same for SYNFlood, which leaves few records", r.SYN_VERDICT),
    "icmp_flood_verdicts": Quantity("The same for ICMPFlood, which leaves fewer", r.ICMP_VERDICT),
}


class Counter(NamedTuple):
    name: str
    scope: int
    quantity: Quantity
    seconds: int

    @classmethod
    def named(cls, name: str) -> "Counter":
        if not (found := _NAME.fullmatch(name)):
            raise ValueError(f"{name!r} is not a counter, which is written like pair.ports_15m")
        scope, quantity, seconds = found[1], found[2], int(found[3]) * (60 if found[4] == "m" else 1)
        for part, known in (scope, r.SCOPES), (quantity, QUANTITIES):
            if part not in known:
                raise ValueError(f"in {name}, {part!r} is not one of {', '.join(known)}")
        if seconds > LONGEST_WINDOW:
            raise ValueError(f"the window of {name} is over {LONGEST_WINDOW // 60} minutes")
        return cls(name, r.SCOPES[scope], QUANTITIES[quantity], seconds)

    @property
    def lacks(self) -> int:
        """A scan that has been reported is no flood as well, unless it stays on one port."""
        flood = self.quantity.needs & r.FAILED and not self.quantity.needs & r.PROBE
        copies = 0 if self.quantity.needs & r.FORGERY else r.COPY
        return self.quantity.lacks | copies | (_SCAN if flood and not self.scope & _PORTS else 0)
