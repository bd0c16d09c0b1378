"""A batch of captured packets, read in place with NumPy, and the Ethernet capture that Argus is given."""

import struct
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fl5g_shared.errors import InputError

Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]

IPV4, IPV6 = 0x0800, 0x86DD
ETHERNET = 1
# By libpcap's link type: the length of the link header, and where in it the EtherType is, if anywhere.
LINKS = {
    ETHERNET: (14, 12),
    113: (16, 14),  # Linux cooked, as from the interface `any`
    276: (20, 0),  # Linux cooked, version 2
    12: (0, None),  # raw IP, as from a tun device
    228: (0, None),  # raw IPv4
    229: (0, None),  # raw IPv6
    0: (4, None),  # BSD loopback
    108: (4, None),  # OpenBSD loopback
}
RECORD_HEADER, ETHERNET_HEADER, MAC_BYTES = 16, 14, 12
KEPT_BYTES = 178  # of a frame's payload; Argus reads headers only, and takes sizes from the record
PCAP_HEADER = struct.pack("=IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, ETHERNET_HEADER + KEPT_BYTES, ETHERNET)

_captured_length = struct.Struct("=8xI").unpack_from


@dataclass(frozen=True)
class Payloads:
    """What each packet of a batch carries, as a place in the batch."""

    ethertype: Numbers
    start: Numbers
    length: Numbers  # as sent; the capture may hold less
    wanted: Mask


@dataclass(frozen=True)
class Packets:
    data: NDArray[np.uint8]
    link: int
    times: NDArray[np.uint32]  # seconds and microseconds
    start: Numbers
    end: Numbers
    length: Numbers  # as sent

    @classmethod
    def parse(cls, records: bytes, link: int) -> Self:
        """Index whole pcap records, in this machine's byte order."""
        if link not in LINKS:
            raise InputError(f"link type {link} is not supported; capture Ethernet, Linux cooked or raw IP")
        offsets, offset, size = [], 0, len(records)
        while offset < size:
            offsets.append(offset)
            offset += RECORD_HEADER + _captured_length(records, offset)[0]
        data = np.frombuffer(records + bytes(2 * KEPT_BYTES), np.uint8)
        first = np.array(offsets, np.int64)
        headers = sliding_window_view(data, RECORD_HEADER)[first].view(np.uint32)
        start = first + RECORD_HEADER
        return cls(data, link, headers[:, :2], start, start + headers[:, 2], headers[:, 3].astype(np.int64))

    def __len__(self) -> int:
        return len(self.start)

    def byte(self, at: Numbers) -> Numbers:
        """Reading past a packet's end is safe but gives nonsense, so compare with `end` afterwards."""
        return self.data.take(at, mode="clip").astype(np.int64)

    def word(self, at: Numbers) -> Numbers:
        return self.byte(at) << 8 | self.byte(at + 1)

    def ip_ethertype(self, at: Numbers) -> Numbers:
        """The EtherType for the IP header that starts there, or 0 if none does."""
        version = self.byte(at) >> 4
        return np.where(version == 4, IPV4, np.where(version == 6, IPV6, 0))

    def payloads(self) -> Payloads:
        """What follows the link header."""
        header, ethertype_at = LINKS[self.link]
        start = self.start + header
        ethertype = self.ip_ethertype(start) if ethertype_at is None else self.word(self.start + ethertype_at)
        return Payloads(ethertype, start, self.length - header, (start < self.end) & (self.length > header))

    def as_ethernet(self, payloads: Payloads) -> bytes:
        """Records for PCAP_HEADER, each payload behind an Ethernet header: sizes are alike on any link."""
        rows = np.flatnonzero(payloads.wanted)
        start, length = payloads.start[rows], payloads.length[rows]
        kept = np.minimum(np.minimum(self.end[rows] - start, length), KEPT_BYTES)
        body = RECORD_HEADER + ETHERNET_HEADER
        records = np.zeros((len(rows), body + KEPT_BYTES), np.uint8)
        headers = records[:, :RECORD_HEADER].view(np.uint32)
        headers[:, :2] = self.times[rows]
        headers[:, 2] = ETHERNET_HEADER + kept
        headers[:, 3] = ETHERNET_HEADER + length
        if self.link == ETHERNET:
            records[:, RECORD_HEADER : body - 2] = sliding_window_view(self.data, MAC_BYTES)[self.start[rows]]
        records[:, body - 2 : body].view(">u2")[:, 0] = payloads.ethertype[rows]
        records[:, body:] = sliding_window_view(self.data, KEPT_BYTES)[start]
        used = np.arange(body + KEPT_BYTES, dtype=np.uint8) < (body + kept).astype(np.uint8)[:, None]
        return bytes(records[used].data)
