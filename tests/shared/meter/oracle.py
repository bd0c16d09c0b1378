"""Argus's records for a capture, and how far the meter's agree with them.

Argus cannot see into GTP-U, so it gets the IP packets in plain Ethernet frames, unwrapped here by code that
shares nothing with the meter's parser.
"""

import csv
import gzip
import io
import shutil
import struct
import subprocess
import tempfile
import zlib
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.header import RA_FIELDS
from fl5g_shared.flows.reader import read_stream
from fl5g_shared.flows.schema import BENIGN, Proto
from fl5g_shared.meter.files import read_frames
from fl5g_shared.meter.meter import Meter
from fl5g_shared.model.model import DEFAULT_MODEL, Model

# By link type: the length of its header, and where the EtherType is.
LINKS = {
    1: (14, 12),
    113: (16, 14),
    276: (20, 0),
    **dict.fromkeys((12, 101, 228, 229), (0, None)),
    0: (4, None),
}
IP_TYPES = {4: b"\x08\x00", 6: b"\x86\xdd"}


def captures(data, tuning):
    """The captures that the meter was tuned on, or the others. A family is never split."""
    with (data / "recorded/manifest.csv").open() as manifest:
        files = [(data / "recorded" / row["file"], row["family"]) for row in csv.DictReader(manifest)]
    files += [(path, path.name[0]) for path in sorted(data.glob("captures/*.pcap"))]
    return [
        path
        for path, family in files
        if ".pcap" in path.name and (zlib.crc32(family.encode()) % 2 == 0) == tuning
    ]


def content_of(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def frames_of(capture):
    return read_frames(io.BufferedReader(io.BytesIO(capture)))


def metered(capture, meter=None):
    meter = meter or Meter()
    return Flows.concat([*map(meter.feed, frames_of(capture)), meter.finish()])


def by_argus(capture, padded=False):
    """With `padded`, short frames keep Ethernet's padding, which Argus counts."""
    parts = [struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)]
    for time, packet, length in _ip_packets(capture):
        size = length if padded else _ip_length(packet) or length
        frame = b"\2\0\0\0\0\2\2\0\0\0\0\1" + IP_TYPES[packet[0] >> 4] + packet[: min(size, 200)]
        parts += [struct.pack("<4I", *divmod(time, 10**6), len(frame), 14 + size), frame]
    if len(parts) == 1:
        return Flows.of(0)
    with tempfile.TemporaryDirectory() as folder:
        packets, records = Path(folder, "in.pcap"), Path(folder, "out.argus")
        packets.write_bytes(b"".join(parts))
        argus = shutil.which("argus") or "/usr/sbin/argus"
        subprocess.run(
            [argus, "-X", "-S", "5", "-r", packets, "-w", records], check=True, capture_output=True
        )
        text = subprocess.check_output(["ra", "-X", "-n", "-u", "-c", ",", "-r", records, "-s", RA_FIELDS])
    return Flows.concat([parsed.flows for parsed in read_stream(io.BytesIO(text), "ra")])


def _ip_packets(capture):
    tunnelled = set()  # datagrams whose first fragment stood for the whole inner packet
    for data, frames in frames_of(capture):
        for time, start, captured, length, link in frames.tolist():
            frame = data[start : start + captured].tobytes()
            at, typed = LINKS[link]
            while typed is not None and frame[typed : typed + 2] in (b"\x81\x00", b"\x88\xa8"):
                at, typed = at + 4, at + 2
            if _is_ip(frame[at:]) and (typed is None or frame[typed : typed + 2] in IP_TYPES.values()):
                packet = frame[at:]
                datagram = packet[4:6] + packet[12:20]
                later = packet[0] >> 4 == 4 and int.from_bytes(packet[6:8]) & 0x1FFF
                if not later and (inner := _in_gtpu(packet)):
                    tunnelled.add(datagram)
                    yield time, inner, _ip_length(inner)
                elif not (later and datagram in tunnelled):
                    yield time, packet, length - at


def _is_ip(packet):
    return len(packet) >= 20 and packet[0] >> 4 in IP_TYPES


def _ip_length(packet):
    return int.from_bytes(packet[2:4]) if packet[0] >> 4 == 4 else 40 + int.from_bytes(packet[4:6])


def _in_gtpu(packet):
    proto, at = (packet[9], 4 * (packet[0] & 15)) if packet[0] >> 4 == 4 else (packet[6], 40)
    ports, gtp = (packet[at : at + 2], packet[at + 2 : at + 4]), packet[at + 8 :]
    if proto != 17 or b"\x08\x68" not in ports or len(gtp) < 28 or gtp[0] >> 4 != 3 or gtp[1] != 255:
        return None
    at = 12 if gtp[0] & 7 else 8
    while gtp[0] & 4 and at < len(gtp) and gtp[at - 1] and gtp[at]:
        at += 4 * gtp[at]
    return gtp[at:] if _is_ip(gtp[at:]) else None


def connections(flows):
    """The rows of each connection: a protocol and two ends in either order, with ports for TCP and UDP."""
    has_ports = np.isin(flows.proto, (Proto.TCP, Proto.UDP))
    sport, dport = (np.nan_to_num(flows[name] * has_ports).tolist() for name in ("Sport", "Dport"))
    sources = zip(flows.src.to_pylist(), sport, strict=True)
    targets = zip(flows.dst.to_pylist(), dport, strict=True)
    rows = defaultdict(list)
    for row, (proto, *ends) in enumerate(zip(flows.proto.tolist(), sources, targets, strict=True)):
        rows[proto, *sorted(ends)].append(row)
    return rows


def agreement(path):
    """Of the connections that either finds, how many have the same totals, and the same verdict.

    A connection's verdict is attack if that of any of its records is.
    """
    capture, model = content_of(path), Model.load(DEFAULT_MODEL)
    ours = metered(capture, meter := Meter())
    totals, argus_totals = _totals(ours), _totals(by_argus(capture))
    verdicts, argus_verdicts = _verdicts(ours, model), _verdicts(by_argus(capture, padded=True), model)
    found = totals.keys() | argus_totals.keys()
    return Counter(
        connections=len(found),
        duplicates=meter.counters()["duplicates"],
        totals=sum(totals.get(key) == argus_totals.get(key) for key in found),
        verdicts=sum(key in verdicts and verdicts[key] == argus_verdicts.get(key) for key in found),
    )


def _totals(flows):
    packets, size = (
        (flows["SrcPkts"] + flows["DstPkts"]).tolist(),
        (flows["SrcBytes"] + flows["DstBytes"]).tolist(),
    )
    return {
        key: (sum(packets[row] for row in rows), sum(size[row] for row in rows))
        for key, rows in connections(flows).items()
    }


def _verdicts(flows, model):
    attack = (model.classify(flows).classes != BENIGN).tolist() if len(flows) else []
    return {key: any(attack[row] for row in rows) for key, rows in connections(flows).items()}
