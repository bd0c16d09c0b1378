"""Flows as `nfdump -o csv` prints a router's NetFlow records of the same traffic."""

import gzip
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl5g_shared.flows.schema import Proto, State
from tests.writers.connections import chosen, connections, joined, text, write_lines

IDLE_SECONDS = 60
NAMES = (
    "ts,te,td,sa,da,sp,dp,pr,flg,fwd,stos,ipkt,ibyt,opkt,obyt,in,out,sas,das,smk,dmk,dtos,dir,nh,nhb,svln,dvln,"
    "ismc,odmc,idmc,osmc,mpls1,mpls2,mpls3,mpls4,mpls5,mpls6,mpls7,mpls8,mpls9,mpls10,cl,sl,al,ra,eng,exid,tr"
)
LATER_NAMES = "firstSeen,duration,proto,srcAddr,srcPort,dstAddr,dstPort,packets,bytes,flows"
_REST = (
    f"{'0,' * 10}0.0.0.0,0.0.0.0,0,0,{'00:00:00:00:00:00,' * 4}{'0-0-0,' * 10}{'    0.000,' * 3}"
    "192.0.2.1,0/0,1,1970-01-01 00:00:00.000"
)
_FLAGS = pa.array(
    ["".join(f if code >> 7 - at & 1 else "." for at, f in enumerate("CEUAPRSF")) for code in range(32)]
)


def _flags(each):
    """The source's and the destination's, as far as the states, the handshake and the sizes tell."""
    answered = each.packets[1] > 0
    push = (each.frame_bytes > 80 * each.packets) & (each.established | ~(each.syn | each.lone_syn_ack))
    bare_answer = answered & (each.frame_bytes[1] <= 80 * each.packets[1])
    refused = each.reset & ~each.accepted & bare_answer
    syn = np.array([each.syn | each.lone_syn_ack, each.accepted])
    reset = np.array([each.reset & ~refused, refused])
    ack = np.array([each.established | ~each.syn, answered])
    return (each.fin + 2 * syn + 4 * reset + 8 * push + 16 * ack) * (each.proto == Proto.TCP)


def _records(flows):
    """A record for each direction that has packets, and the order in which they expire."""
    each = connections(flows, np.full(len(flows), IDLE_SECONDS))
    size, icmp = len(each.proto), np.isin(each.proto, (Proto.ICMP, Proto.ICMP6))
    reply = np.where(each.first_state == State.ECO, 129 * (each.proto == Proto.ICMP6), each.icmp_type)
    ports = each.ports * np.isin(each.proto, (Proto.TCP, Proto.UDP, Proto.SCTP))
    first = np.where(each.packets > 1, each.start, [each.start, each.end])
    last = np.where(each.packets > 1, each.end, first)
    columns = {
        "first": np.floor(first * 1000).astype(np.int64).ravel(),
        "last": np.floor(last * 1000).astype(np.int64).ravel(),
        "sa": pa.concat_arrays(each.addresses),
        "da": pa.concat_arrays(each.addresses[::-1]),
        "sp": ports.ravel(),
        "dp": np.where(icmp, 256 * np.array([each.icmp_type, reply]), ports[::-1]).ravel(),
        "proto": np.tile(each.proto, 2),
        "flags": _flags(each).ravel(),
        "packets": each.packets.ravel(),
        "bytes": np.maximum(each.frame_bytes - 14 * each.packets, 0).ravel(),
    }
    expires = np.where(each.fin | each.reset, last, last + IDLE_SECONDS).ravel()
    order = np.lexsort((np.arange(2 * size) % max(size, 1), expires))
    return columns, order[columns["packets"][order] > 0]


def _dates(milliseconds):
    seconds, places = np.unique(milliseconds.to_numpy() // 1000, return_inverse=True)
    dates = [time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second)) for second in seconds.tolist()]
    return pa.array(dates, pa.string()).take(places)


def _thousandths(milliseconds):
    return pc.ascii_lpad(text(milliseconds % 1000), 3, "0")


def _duration(rows):
    milliseconds = rows["last"].to_numpy() - rows["first"].to_numpy()
    return joined(milliseconds // 1000, ".", _thousandths(milliseconds))


def _protocols(rows, words, other):
    known = Proto.TCP, Proto.UDP, Proto.ICMP, Proto.ICMP6, Proto.SCTP
    return chosen([rows["proto"].to_numpy() == proto for proto in known], words, other)


def write_csv(flows, path):
    """As nfdump 1.7.1 and 1.6."""

    def line(rows):
        times = _dates(rows["first"]), _dates(rows["last"]), _duration(rows)
        ends = (rows[name] for name in ("sa", "da", "sp", "dp"))
        kind = _protocols(rows, ["TCP", "UDP", "ICMP", "ICMP6", "SCTP"], "GRE"), _FLAGS.take(rows["flags"])
        return joined(*times, *ends, *kind, "0,0", rows["packets"], rows["bytes"], _REST, between=",")

    columns, order = _records(flows)
    totals = f"{len(order)},{columns['bytes'].sum()},{columns['packets'].sum()},0,0,0"
    trailer = f"Summary\nflows,bytes,packets,avg_bps,avg_pps,avg_bpp\n{totals}\n"
    write_lines(path, columns, order, line, NAMES + "\n", trailer)


def write_later_csv(flows, path):
    """As later releases do by default: with milliseconds, and without flags."""

    def line(rows):
        first = joined(_dates(rows["first"]), ".", _thousandths(rows["first"].to_numpy()))
        proto, port = _protocols(rows, ["6", "17", "1", "58", "132"], "47"), rows["dp"].to_numpy()
        dport = pc.if_else(pc.equal(proto, "1"), joined(port >> 8, ".", port & 255), text(port))
        ends = rows["sa"], rows["sp"], rows["da"], dport
        return joined(first, _duration(rows), proto, *ends, rows["packets"], rows["bytes"], "1", between=",")

    write_lines(path, *_records(flows), line, LATER_NAMES + "\n")


def from_capture(capture, path):
    """Through the real nfpcapd and nfdump. They count a cut packet whole, and do not open GTP-U."""
    with tempfile.TemporaryDirectory() as folder, Path(path).open("wb") as out:
        plain, records = Path(folder, "capture"), Path(folder, "records")
        records.mkdir()
        packets = Path(capture).read_bytes()
        plain.write_bytes(gzip.decompress(packets) if Path(capture).suffix == ".gz" else packets)
        subprocess.run(["nfpcapd", "-r", plain, "-w", records], check=True, capture_output=True, timeout=120)
        subprocess.run(["nfdump", "-R", records, "-o", "csv"], check=True, stdout=out, timeout=120)


WRITERS = {"nfdump": write_csv, "nfdump-later": write_later_csv}
