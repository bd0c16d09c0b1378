"""An operator's labels and the flows that each selects, in a file that the pipeline never writes to."""

import math
import socket
import sqlite3
from collections.abc import Iterable, Mapping
from enum import StrEnum

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from fl5g_agent.incidents.eve import DATED
from fl5g_agent.store import samples, window_samples
from fl5g_agent.store.samples import Stratum
from fl5g_agent.store.sampling import Sample
from fl5g_agent.store.window_samples import Windows
from fl5g_shared.database import Damaged, Database
from fl5g_shared.errors import FormatError
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.model.host import FIRST_OWN
from fl5g_shared.net import parse_subnet

TIME_RESOLUTION = 1e-6  # alerts round their times to this
LIVE_SECONDS = 120  # a flow that arrives later than this after its start is taken to be replayed
_MAPPED = bytes(10) + b"\xff\xff"  # before an IPv4 address in its IPv6 form
OPERATOR = "operator"
FLOWS_PER_CLASS = 10_000  # shared evenly among the class's labels once they hold more
WINDOWS_PER_CLASS = 4000

LABELS = Database(
    "labels.db",
    f"{samples.SCHEMA}; CREATE TABLE IF NOT EXISTS labels (id INTEGER PRIMARY KEY AUTOINCREMENT, label BLOB)",
)


class Selection(msgspec.Struct, frozen=True):
    """Flows that meet every condition. Addresses may be subnets, and an empty condition allows anything."""

    start: float
    end: float
    addresses: tuple[str, ...] = ()  # at either end of the flow
    peers: tuple[str, ...] = ()  # at its other end
    origin: str | None = None
    classes: tuple[int, ...] = ()  # that the flow has so far, by verdict or by label

    def matches(self, sample: Sample, origin: str) -> NDArray[np.bool_]:
        """A live flow is placed at its start time. A replayed one is also found by when it arrived."""
        flows = sample.flows
        found = self._placed(flows["StartTime"], sample.arrived, origin)
        if self.classes:
            found &= np.isin(flows.label, self.classes)
        if (self.addresses or self.peers) and found.any():
            found &= self._between(flows.src, flows.dst) | self._between(flows.dst, flows.src)
        return found

    def covers(self, windows: Windows, origin: str) -> NDArray[np.bool_]:
        """A window is placed as its last flow is. An end with many hosts is no address.

        Such an end meets only a condition that is empty or a subnet, and only if the other end meets its own.
        """
        found = self._placed(windows["end"], windows["arrived"], origin)
        if not (self.addresses or self.peers) or not found.any():
            return found
        ends, hosts = (windows["ends"][:, :2], windows["ends"][:, 2:]), np.zeros_like(found)
        for named, others in (self.addresses, self.peers), (self.peers, self.addresses):
            wide = any(parse_subnet(each).num_addresses > 1 for each in others)
            for end, other in ends, ends[::-1]:
                fits = _holds(others, other) | (wide & ~other.any(axis=1)) if others else True
                hosts |= _holds(named, end) & fits
        return found & hosts

    def _placed(
        self, started: NDArray[np.float64], arrived: NDArray[np.float64], origin: str
    ) -> NDArray[np.bool_]:
        started = np.where(started > DATED[0], started, math.nan)
        live = np.abs(arrived - started) <= LIVE_SECONDS
        found = self._during(started) | (self._during(arrived) & ~live)
        found &= self.origin in (None, origin)
        return found

    def _during(self, times: NDArray[np.float64]) -> NDArray[np.bool_]:
        return (self.start - TIME_RESOLUTION <= times) & (times <= self.end + TIME_RESOLUTION)

    def _between(self, one_end: pa.StringArray, other_end: pa.StringArray) -> NDArray[np.bool_]:
        return _among(one_end, self.addresses) & _among(other_end, self.peers)


def _among(column: pa.StringArray, subnets: Iterable[str]) -> NDArray[np.bool_]:
    ranges = [(network[0].packed, network[-1].packed) for network in map(parse_subnet, subnets)]
    if not ranges:
        return np.ones(len(column), np.bool_)
    encoded = column.dictionary_encode()
    inside = [_inside(address, ranges) for address in encoded.dictionary.to_pylist()]
    among: NDArray[np.bool_] = np.array(inside, np.bool_).take(encoded.indices.to_numpy())
    return among


def _holds(subnets: Iterable[str], ends: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Whether each address, as two words, is in one of the subnets."""
    addresses = ends.astype(">u8").view("S16").ravel()
    found = np.zeros(len(ends), np.bool_)
    for network in map(parse_subnet, subnets):
        first, last = (
            np.array(_MAPPED * (network.version == 4) + network[at].packed, "S16") for at in (0, -1)
        )
        found |= (first <= addresses) & (addresses <= last) & (_is_ipv4(ends) == (network.version == 4))
    return found & ends.any(axis=1)


def is_from(windows: Windows, hosts: Iterable[str]) -> NDArray[np.bool_]:
    """Whether each window's source is one of these hosts, or is many hosts."""
    packed = [(_MAPPED + address)[-16:] for address in map(_packed, hosts) if address]
    sources = windows["ends"][:, :2].astype(">u8").view("S16").ravel()
    return np.isin(sources, np.array([bytes(16), *packed], "S16"))


def _is_ipv4(ends: NDArray[np.uint64]) -> NDArray[np.bool_]:
    mapped: NDArray[np.bool_] = (ends[:, 0] == 0) & (ends[:, 1] >> 32 == 0xFFFF)
    return mapped


def _inside(text: str, ranges: list[tuple[bytes, bytes]]) -> bool:
    address = _packed(text)
    return any(first <= address <= last and len(address) == len(first) for first, last in ranges)


def _packed(text: str) -> bytes:
    """Several times faster than `ipaddress`, which matters where a flood has forged its sources."""
    try:
        return socket.inet_pton(socket.AF_INET6 if ":" in text else socket.AF_INET, text).removeprefix(
            _MAPPED
        )
    except (OSError, ValueError):
        return b""  # blank, or a MAC address


class Action(StrEnum):
    DISMISS = "dismiss"
    CONFIRM = "confirm"
    RANGE = "range"
    NORMAL = "normal"


class Label(msgspec.Struct, frozen=True, kw_only=True):
    id: int = 0
    made: float
    action: Action
    class_name: str = msgspec.field(name="class")
    selection: Selection
    matched: int = 0
    trains: bool = True
    incident: str | None = None
    allow_rule: str | None = None
    note: str = ""
    window_selection: Selection | None = None  # if it differs from that of the flows

    @property
    def code(self) -> int:
        """Of its class. All of the operator's own classes share one."""
        return CLASSES.index(self.class_name) if self.class_name in CLASSES else FIRST_OWN

    @property
    def rank(self) -> tuple[bool, int]:
        """Where labels disagree, the highest wins."""
        return self.action != Action.NORMAL, self.id


def add(db: sqlite3.Connection, label: Label, sample: Sample, windows: Mapping[str, Windows]) -> Label:
    """Store a label with the flows and each origin's windows that it matched, and give it its number."""
    number = db.execute("INSERT INTO labels (label) VALUES (?)", (msgspec.json.encode(label),)).lastrowid
    assert number is not None
    if label.trains and sample:
        stratum = Stratum(label.code, OPERATOR, number, label.code)
        samples.put(db, stratum, sample.labelled(label.class_name), FLOWS_PER_CLASS, label.made)
    for origin, some in windows.items():
        window_samples.put(db, window_samples.Stratum(label.code, origin, number), some, WINDOWS_PER_CLASS)
    return replace(label, id=number)


def remove(db: sqlite3.Connection, label: Label) -> None:
    db.execute("DELETE FROM labels WHERE id = ?", (label.id,))
    samples.remove(db, "slot = ?", label.id)
    window_samples.remove(db, "label = ?", label.id)


def active(db: sqlite3.Connection) -> list[Label]:
    rows = db.execute("SELECT id, label FROM labels ORDER BY id")
    try:
        return [replace(msgspec.json.decode(label, type=Label), id=number) for number, label in rows]
    except msgspec.ValidationError as error:
        raise FormatError(f"{LABELS.name} holds a label that this release cannot read: {error}") from error
    except ValueError as error:
        raise Damaged(f"a label cannot be read: {error}") from error


def flows_of(db: sqlite3.Connection, label: Label) -> Sample:
    return Sample.concat([sample for _, sample in samples.read(db, "slot = ?", label.id)])
