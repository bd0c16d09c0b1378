"""The attacks that a rule or an alert can name."""

from enum import Enum
from typing import Literal, NamedTuple, get_args

FIRST_SIGNATURE_ID = 1_550_000  # Suricata leaves 1,000,000 to 1,999,999 for local use

Kind = Literal["flood", "scan", "slow", "abuse"]
KINDS: tuple[Kind, ...] = get_args(Kind)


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
