"""What can be counted. A rule names a counter as `scope.name_window`, such as `pair.ports_15m`."""

import re
from typing import NamedTuple

from fl5g_shared.rules import flags as f

LONGEST_WINDOW = 3600
FLOWS, PACKETS, BYTES = range(3)

_NAME = re.compile(r"(\w+)\.(\w+)_([1-9]\d{0,3})([sm])")
_SCAN = f.SCANNED | f.SWEPT
_NOT_ATTEMPT = f.LATER | f.RETRY | f.STREAM | f.INVITED
_NOT_RAW = _NOT_ATTEMPT | f.CLIENT | f.MIDSTREAM
_HALF_SEEN = f.MIDSTREAM | f.STREAM
_INVITED = _HALF_SEEN | f.INVITED
_NOT_PROBE = f.REPLY | f.SCANNED
_NOT_SWEEP = f.REPLY | f.PEER | f.LOOPBACK | _SCAN
_SOURCES, _VICTIMS, _PORTS = 1 << f.SOURCE, 1 << f.VICTIM, 1 << f.PORT
_CONNECTIONS = _SOURCES | 1 << f.SOURCE_PORT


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
    "conversations": Quantity("New flows in which both ends talked", f.CONVERSED, f.LATER),
    "failures": Quantity(
        "New flows that were unanswered, refused or left half open, and pings",
        f.FAILED,
        f.LATER | f.REPLY | f.STREAM,
    ),
    "flagged_failures": Quantity(
        "Failures that the model calls a flood", f.FAILED | f.FLAGGED, f.LATER | f.REPLY
    ),
    "flagged_pings": Quantity("Pings that the model calls a flood", f.PING | f.FLAGGED, f.LATER | f.REPLY),
    "attempts": Quantity(
        "Failures and replies that nobody asked for, less clients' retries", f.FAILED, _NOT_ATTEMPT
    ),
    "attempt_sources": Quantity("Sources of attempts", f.FAILED, _NOT_ATTEMPT, distinct=_SOURCES),
    "attempt_victims": Quantity("Hosts that got attempts", f.FAILED, _NOT_ATTEMPT, distinct=_VICTIMS),
    "raw_attempts": Quantity(
        "Attempts that no operating system or log sender would make", f.FAILED, _NOT_RAW
    ),
    "stranger_attempts": Quantity(
        "Raw attempts from sources without a conversation in 30 minutes", f.FAILED, _NOT_RAW | f.KNOWN
    ),
    "strangers": Quantity("Sources of those", f.FAILED, _NOT_RAW | f.KNOWN, distinct=_SOURCES),
    "failed_packets": Quantity(
        "Packets that led to no conversation, less TCP past its handshake, QUIC and tunnels",
        f.FAILED,
        _HALF_SEEN,
        PACKETS,
    ),
    "failed_bytes": Quantity("The bytes of those", f.FAILED, _HALF_SEEN, BYTES),
    "odd_packets": Quantity(
        "Failed packets that are not like media: small, or to a well-known port",
        f.FAILED,
        _HALF_SEEN | f.MEDIA,
        PACKETS,
    ),
    "uninvited_packets": Quantity(
        "Failed packets, less media between hosts that also converse", f.FAILED, _INVITED, PACKETS
    ),
    "uninvited_sources": Quantity("Sources of those", f.FAILED, _INVITED, distinct=_SOURCES),
    "uninvited_victims": Quantity("Hosts that got those", f.FAILED, _INVITED, distinct=_VICTIMS),
    "raw_packets": Quantity("Packets of raw attempts", f.FAILED, _NOT_RAW, PACKETS),
    "one_way_bytes": Quantity(
        "Bytes of QUIC, tunnels and speed tests that got no answer", f.FAILED | f.STREAM, 0, BYTES
    ),
    "one_way_streams": Quantity("New flows of those", f.FAILED | f.STREAM, f.LATER),
    "small_packets": Quantity(
        "Small packets of any flow without a conversation", f.FAILED | f.SMALL, 0, PACKETS
    ),
    "stranger_packets": Quantity(
        "Small TCP packets past a handshake, unanswered, from strangers",
        f.FAILED | f.SMALL | f.MIDSTREAM,
        f.KNOWN,
        PACKETS,
    ),
    "reflected_packets": Quantity("Packets of replies that nobody asked for", f.REFLECTED, 0, PACKETS),
    "reflectors": Quantity("Sources of those", f.REFLECTED, distinct=_SOURCES),
    "syn_ack_strangers": Quantity(
        "Strangers that sent a SYN-ACK that nobody asked for", f.SYN_ACK, f.KNOWN, distinct=_SOURCES
    ),
    "requests": Quantity("Small UDP packets that got small answers", f.REQUESTS, f.LOOPBACK, PACKETS),
    "empty_requests": Quantity(
        "New flows of such packets that carry no data", f.REQUESTS | f.TINY, f.LOOPBACK | f.LATER
    ),
    "control_requests": Quantity("Packets to PFCP or GTP-C", f.CONTROL, 0, PACKETS),
    "nested_packets": Quantity(
        "Packets to GTP-U, GTP-C or PFCP inside a GTP-U tunnel", f.TUNNELLED | f.CORE, 0, PACKETS
    ),
    "forged_flows": Quantity("Flows from an address that is not their uplink tunnel's own", f.FORGERY),
    "inbound_flows": Quantity("Flows to a subscriber from elsewhere", f.TO_SUBSCRIBER, f.FROM_SUBSCRIBER),
    "outbound_flows": Quantity("Flows from a subscriber to elsewhere", f.FROM_SUBSCRIBER, f.TO_SUBSCRIBER),
    "between_subscribers_flows": Quantity(
        "Flows from one subscriber to another", f.FROM_SUBSCRIBER | f.TO_SUBSCRIBER
    ),
    "busy_connections": Quantity(
        "Connections from sources that open over 1.5 a second to that service", f.SERVED | f.BUSY, f.LOOPBACK
    ),
    "alike_connections": Quantity(
        "Connections of about the size of the last, less polls of a few bytes",
        f.SERVED | f.ALIKE,
        f.TINY | f.LOOPBACK,
    ),
    "regular_connections": Quantity(
        "Connections that follow the last at a steady interval", f.SERVED | f.REGULAR
    ),
    "flagged_connections": Quantity(
        "Busy connections that the model calls an attack, less polls",
        f.SERVED | f.BUSY | f.FLAGGED,
        f.TINY | f.LOOPBACK,
    ),
    "held": Quantity(
        "Connections that stay open with next to no data", f.HELD, f.LOOPBACK, distinct=_CONNECTIONS
    ),
    "trickling": Quantity(
        "Held connections whose client sends a little, and gets no data back",
        f.HELD | f.TRICKLE,
        f.LOOPBACK,
        distinct=_CONNECTIONS,
    ),
    "trickling_sources": Quantity("Sources of those", f.HELD | f.TRICKLE, f.LOOPBACK, distinct=_SOURCES),
    "logins": Quantity(
        "Short conversations of one size with SSH, Telnet, FTP, RDP or VNC", f.LOGIN | f.ALIKE, f.LOOPBACK
    ),
    "ports": Quantity(
        "Ports that got a probe: a new flow of a few small packets",
        f.PROBE,
        _NOT_PROBE | f.TRACEROUTE,
        distinct=_PORTS,
    ),
    "low_ports": Quantity("Those below 10000", f.PROBE, _NOT_PROBE | f.HIGH_PORT, distinct=_PORTS),
    "missed_ports": Quantity(
        "Low ports whose probe was unanswered or refused",
        f.PROBE | f.FAILED,
        _NOT_PROBE | f.HIGH_PORT,
        distinct=_PORTS,
    ),
    "random_probes": Quantity(
        "Source ports of raw probes to ports from 10000 up",
        f.PROBE | f.HIGH_PORT | f.FAILED,
        _NOT_PROBE | f.CLIENT,
        distinct=_CONNECTIONS,
    ),
    "probed_hosts": Quantity(
        "Hosts that got a probe, other than for DNS, and had no conversation with its source before",
        f.PROBE,
        _NOT_SWEEP | f.DNS,
        distinct=_VICTIMS,
    ),
    "missed_hosts": Quantity(
        "Hosts that got such a probe, DNS too, and did not answer or refused it",
        f.PROBE | f.FAILED,
        _NOT_SWEEP | f.REACHED,
        distinct=_VICTIMS,
    ),
    "missed_services": Quantity(
        "Those missed on ports below 10000, less what a browser sends to 80 and 443",
        f.PROBE | f.FAILED,
        _NOT_SWEEP | f.REACHED | f.WEB | f.HIGH_PORT,
        distinct=_VICTIMS,
    ),
    "missed_tcp_services": Quantity(
        "Those missed over TCP",
        f.PROBE | f.FAILED | f.TCP,
        _NOT_SWEEP | f.REACHED | f.WEB | f.HIGH_PORT,
        distinct=_VICTIMS,
    ),
    "reached": Quantity("New flows that were answered", f.REACHED, f.LATER),
    "attack_verdicts": Quantity(
        "Flows without addresses that the model gives one class of attack", f.ATTACK_VERDICT
    ),
    "syn_flood_verdicts": Quantity("The same for SYNFlood, which leaves few records", f.SYN_VERDICT),
    "icmp_flood_verdicts": Quantity("The same for ICMPFlood, which leaves fewer", f.ICMP_VERDICT),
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
        for part, known in (scope, f.SCOPES), (quantity, QUANTITIES):
            if part not in known:
                raise ValueError(f"in {name}, {part!r} is not one of {', '.join(known)}")
        if seconds > LONGEST_WINDOW:
            raise ValueError(f"the window of {name} is over {LONGEST_WINDOW // 60} minutes")
        return cls(name, f.SCOPES[scope], QUANTITIES[quantity], seconds)

    @property
    def lacks(self) -> int:
        """A scan that has been reported is no flood as well, unless it stays on one port."""
        flood = self.quantity.needs & f.FAILED and not self.quantity.needs & f.PROBE
        copies = 0 if self.quantity.needs & f.FORGERY else f.COPY
        return self.quantity.lacks | copies | (_SCAN if flood and not self.scope & _PORTS else 0)
