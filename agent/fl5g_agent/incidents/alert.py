"""What detection reports."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from fl5g_shared.rules.attacks import Attack, Kind

if TYPE_CHECKING:
    from fl5g_shared.flows.batch import Flows

Phase = Literal["open", "update", "close"]
Basis = Literal["verdicts", "shape", "both"]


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
