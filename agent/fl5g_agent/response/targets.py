"""Which senders of an alert may be blocked."""

from collections.abc import Iterator, Sequence
from ipaddress import IPv4Network, IPv6Network, ip_address
from typing import Literal

import msgspec

from fl5g_shared.rules.attacks import Attack

Networks = Sequence[IPv4Network | IPv6Network]

REFLECTION = Attack.UDP_REFLECTION.value.technique


class Metadata(msgspec.Struct):
    incident_id: tuple[str]
    phase: tuple[Literal["open", "update", "close"]]
    mitre_technique_id: tuple[str, ...] = ()
    teid: tuple[str, ...] = ()
    gnb: tuple[str, ...] = ()
    victim_gnb: tuple[str, ...] = ()
    main_tunnels: tuple[str, ...] = ()
    main_sources: tuple[str, ...] = ()
    proven_sources: tuple[str, ...] = ()


class _Alert(msgspec.Struct):
    signature_id: int
    metadata: Metadata


class Record(msgspec.Struct):
    """What blocking reads of an EVE record."""

    alert: _Alert
    tunnel: dict[str, object] = {}


class Target(msgspec.Struct, frozen=True, order=True):
    """An address, or with a TEID a tunnel between two outer addresses."""

    source: str
    destination: str = ""
    teid: int = 0

    def __post_init__(self) -> None:
        """Nothing but addresses and a number may reach nftables."""
        ends = (self.source, self.destination) if self.destination else (self.source,)
        if len({ip_address(end).version for end in ends}) > 1 or "%" in "".join(ends):
            raise ValueError(f"{' and '.join(ends)!r} cannot be blocked")
        if not 0 <= self.teid < 1 << 32:
            raise ValueError(f"{self.teid} is not a TEID")

    def __str__(self) -> str:
        return (
            f"tunnel {self.source} {self.destination} {self.teid:#010x}" if self.destination else self.source
        )


def judge(record: Record, never: Networks, unforgeable: Networks) -> Iterator[tuple[Target, str]]:
    """Each main sender, with the reason not to block it, or "" if there is none."""
    about = record.alert.metadata
    reflected = REFLECTION in about.mitre_technique_id or record.alert.signature_id in (
        Attack.UDP_REFLECTION.value.id,
        Attack.TCP_REFLECTION.value.id,
    )
    refusal = "it may be a reflector" if reflected else ""
    for tunnel in about.main_tunnels:
        source, destination, teid, subscriber = tunnel.split(" ")
        listed = _within(source, never) or (subscriber != "-" and _within(subscriber, never))
        yield Target(source, destination, int(teid, 16)), "it is never to be blocked" if listed else refusal
    carriers = {*about.gnb, *about.victim_gnb, record.tunnel.get("src_ip"), record.tunnel.get("dest_ip")}
    for source in () if about.teid else about.main_sources:
        address = ip_address(source)
        special = address.is_loopback or address.is_unspecified or address.is_link_local
        if special or source in carriers or _within(source, never):
            yield Target(source), "it is never to be blocked"
        elif source in about.proven_sources or _within(source, unforgeable):
            yield Target(source), refusal
        else:
            yield Target(source), refusal or "it may be forged"


def _within(address: str, networks: Networks) -> bool:
    return any(ip_address(address) in network for network in networks)
