"""What detection reports, and the attacks that it can name."""

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from fl5g_shared.flows.batch import Flows

FIRST_SIGNATURE_ID = 1_550_000  # Suricata leaves 1,000,000 to 1,999,999 for local use

Phase = Literal["open", "update", "close"]
Kind = Literal["flood", "scan", "slow", "abuse"]
Basis = Literal["verdicts", "shape", "both"]


class Signature(NamedTuple):
    number: int
    title: str
    kind: Kind
    class_name: str  # the nearest of the model's classes
    technique: str  # MITRE ATT&CK

    @property
    def id(self) -> int:
        return FIRST_SIGNATURE_ID + self.number

    @property
    def bit(self) -> int:
        return 1 << self.number


class Attack(Enum):
    """Signature numbers are published: add to them, and never reuse one."""

    UDP_FLOOD = Signature(1, "UDP flood", "flood", "UDPFlood", "T1498.001")
    HTTP_FLOOD = Signature(2, "HTTP flood", "flood", "HTTPFlood", "T1499.002")
    SLOW_RATE = Signature(3, "Slow-rate attack", "slow", "SlowrateDoS", "T1499.002")
    CONNECT_SCAN = Signature(4, "TCP connect scan", "scan", "TCPConnectScan", "T1046")
    SYN_SCAN = Signature(5, "SYN scan", "scan", "SYNScan", "T1046")
    UDP_SCAN = Signature(6, "UDP scan", "scan", "UDPScan", "T1046")
    SYN_FLOOD = Signature(7, "SYN flood", "flood", "SYNFlood", "T1499.001")
    ICMP_FLOOD = Signature(8, "ICMP flood", "flood", "ICMPFlood", "T1498.001")
    UDP_REFLECTION = Signature(9, "UDP reflection flood", "flood", "UDPFlood", "T1498.002")
    TCP_REFLECTION = Signature(10, "TCP reflection flood", "flood", "SYNFlood", "T1498.002")
    TCP_FLOOD = Signature(11, "TCP packet flood", "flood", "SYNFlood", "T1499.001")
    IP_FLOOD = Signature(12, "IP packet flood", "flood", "UDPFlood", "T1498.001")
    STEALTH_SCAN = Signature(13, "ACK or FIN scan", "scan", "SYNScan", "T1046")
    TCP_SWEEP = Signature(14, "TCP host sweep", "scan", "SYNScan", "T1046")
    UDP_SWEEP = Signature(15, "UDP host sweep", "scan", "UDPScan", "T1046")
    PING_SWEEP = Signature(16, "Ping sweep", "scan", "SYNScan", "T1018")
    PASSWORD_GUESSING = Signature(17, "Password guessing", "abuse", "HTTPFlood", "T1110.001")
    ABUSE = Signature(18, "Protocol abuse", "abuse", "HTTPFlood", "T1190")

    @classmethod
    def of_class(cls, class_name: str) -> "Attack":
        return next(attack for attack in cls if attack.value.class_name == class_name)


PORT_SCANS = (Attack.SYN_SCAN, Attack.CONNECT_SCAN, Attack.STEALTH_SCAN, Attack.UDP_SCAN)


class Totals(NamedTuple):
    """What an incident's flows add up to. "Sent" is towards the victim."""

    flows: int
    flagged: int
    packets_sent: int
    packets_returned: int
    bytes_sent: int
    bytes_returned: int


class Rates(NamedTuple):
    """Packets and bits a second towards the victim."""

    pps: float
    bps: float
    peak_pps: float
    peak_bps: float


class Tunnel(NamedTuple):
    """One direction of a session on N3."""

    teid: int
    source: str  # the outer addresses
    destination: str
    qfi: int | None
    address: str  # the subscriber's: the inner address that it used first
    first: float  # flow time
    last: float


@dataclass(frozen=True, slots=True)
class Alert:
    """One report on an incident. Addresses are real IP addresses from its flows, or ""."""

    incident_id: str
    phase: Phase
    attack: Attack
    rule: str  # the name of the one that opened it
    technique: str  # MITRE ATT&CK
    basis: Basis
    shape_suffices: bool  # it would have opened whatever the verdicts, so only an allow rule silences it
    reason: str
    origin: str
    model_version: int
    raised: float  # wall-clock seconds
    first: float | None  # flow time, as in Flows["StartTime"]
    last: float | None
    victim: str  # for a sweep, one of the hosts
    network: str  # for a sweep, the smallest subnet that holds the hosts sampled
    port: int | None  # the victim's, where nearly all flows share one
    proto: str
    top_sources: tuple[str, ...]
    sources: int  # distinct; estimated to about 3%
    totals: Totals
    samples: "Flows"
    rates: Rates | None = None
    main_sources: tuple[str, ...] = ()  # each sent a tenth of the sampled packets, not counting replies
    main_tunnels: tuple[Tunnel, ...] = ()  # likewise
    proven_sources: tuple[str, ...] = ()  # the main sources that handshakes prove
    own_class: str = ""  # one of the operator's, which the host model was taught
    tunnels: tuple[Tunnel, ...] = ()  # the uplink tunnels that sent the attack, most active first
    victim_tunnel: Tunnel | None = None  # the downlink tunnel that carried it to the victim
    forged: bool = False  # one of `tunnels` sent from an address that is not its own, or may not be
    direction: str = ""  # inbound, outbound or between_subscribers, where that is known

    @property
    def kind(self) -> Kind:
        return self.attack.value.kind

    @property
    def class_name(self) -> str:
        return self.own_class or self.attack.value.class_name
