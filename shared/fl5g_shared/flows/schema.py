"""The classes, protocols, states and causes that fl5g tells apart, and how they are spelt in flow records."""

import re
import unicodedata
from enum import IntEnum, IntFlag

CLASSES = (
    "Benign",
    "UDPFlood",
    "HTTPFlood",
    "SlowrateDoS",
    "TCPConnectScan",
    "SYNScan",
    "UDPScan",
    "SYNFlood",
    "ICMPFlood",
)
BENIGN = 0
UNLABELLED = -1
UNKNOWN_LABEL = -2
NO_VERDICT = UNLABELLED  # the history stores a verdict in place of a label

Proto = IntEnum("Proto", "OTHER TCP UDP ICMP ICMP6 SCTP", start=0)
# ERROR stands for every ICMP error: unreachable (UR...), time exceeded, redirect and the like.
State = IntEnum("State", "OTHER REQ INT CON ACC FIN RST CLO RSP ECO ECR TST ERROR", start=0)
# PAIRED is the row of a one-way record that was joined to an earlier one. It repeats that flow.
Cause = IntEnum("Cause", "START STATUS PAIRED", start=0)
# How far a TCP handshake was seen to get, in a format that has flags and no times. UNTOLD: go by the times.
Handshake = IntEnum("Handshake", "UNTOLD NONE SYN SYNACK COMPLETE", start=0)


class Missing(IntFlag):
    """What a flow's record could not say, since its format has no such columns."""

    TTL = 1  # sTtl and dTtl, which are NaN
    WINDOW = 2  # SrcWin and DstWin, likewise
    TIMING = 4  # SynAck and AckDat, likewise
    STATE = 8  # it is OTHER
    CAUSE = 16  # it is START, though the record may continue a flow, and may be of any length
    SPLIT = 32  # only totals were given, so how packets or bytes divide between the directions is estimated
    DURATION = 64  # Dur is 0, though the packets may be spread over any time

    @property
    def spelling(self) -> str:
        return (self.name or "").lower().replace("|", "+")


# Argus names UDP flows after what they seem to carry, and `ra -nn` prints numbers.
_PROTO_ALIASES = {
    **dict.fromkeys(("17", "RTP", "RTCP", "UDT"), "UDP"),
    **dict.fromkeys(("58", "IPV6ICMP", "IPV6I", "ICMPV6"), "ICMP6"),
    "6": "TCP",
    "1": "ICMP",
    "132": "SCTP",
}
_ICMP_ERRORS = ("UR", "TXD", "RED", "PAR", "SRC", "PTB")
_CLASS_CODES = {name.upper(): code for code, name in enumerate(CLASSES)}
# Short forms, the names in alerts, and the tools behind 5G-NIDD's slow-rate attacks.
_CLASS_ALIASES = {
    **dict.fromkeys(("SLOWRATE", "SLOWRATEATTACK", "SLOWLORIS", "TORSHAMMER"), "SLOWRATEDOS"),
    "CONNECTSCAN": "TCPCONNECTSCAN",
}


def proto_code(text: str) -> int:
    name = _plain(text)
    return Proto.__members__.get(_PROTO_ALIASES.get(name, name), Proto.OTHER)


def state_code(text: str) -> int:
    name = _plain(text)
    return State.ERROR if name.startswith(_ICMP_ERRORS) else State.__members__.get(name, State.OTHER)


def cause_code(text: str) -> int:
    """A flow's first record is START; any later one is STATUS."""
    return Cause.__members__.get(_plain(text), Cause.STATUS)


def handshake_code(text: str) -> int:
    return Handshake.__members__.get(_plain(text), Handshake.UNTOLD)


def missing_code(text: str) -> int:
    """From names with plus signs between them, such as `ttl+window`."""
    return sum({int(Missing.__members__.get(_plain(name), 0)) for name in text.split("+")})


def class_code(text: str) -> int:
    """The index in CLASSES, whatever the letter case or spacing; UNLABELLED if blank, else UNKNOWN_LABEL."""
    name = _plain(text)
    return _CLASS_CODES.get(_CLASS_ALIASES.get(name, name), UNKNOWN_LABEL) if name else UNLABELLED


def parse_class(text: str, among: tuple[str, ...] = CLASSES) -> str:
    """A class as a user wrote it, in the spelling of CLASSES."""
    if (code := class_code(text)) < 0 or CLASSES[code] not in among:
        raise ValueError(f"class {text!r} is not one of {', '.join(among)}")
    return CLASSES[code]


def _plain(text: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text)).upper()
