"""Zeek's conn.log: one record for each connection, written when it has ended or timed out."""

import functools
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl5g_shared.flows.layouts.layout import FLOATS, WORDS, Columns, Layout, bare, coded, floats
from fl5g_shared.flows.layouts.states import ETHERNET_BYTES, other_states
from fl5g_shared.flows.schema import Handshake, Missing, Proto, State, proto_code

UNSET = "-"
OTHER_LOG = "it is another of Zeek's logs, and only conn.log holds flow records"

_MILLISECONDS = 1e11  # a later time is in these, as with JSON::TS_MILLIS
_PAIRS = ("SrcPkts", "DstPkts"), ("SrcBytes", "DstBytes"), ("Sport", "Dport")
# The shortest history of each conn_state, for a log without histories.
_HISTORIES = {
    **{"S0": "S", "S1": "ShA", "SF": "ShAFf", "S2": "ShAF", "S3": "ShAf", "REJ": "Sr", "OTH": "A"},
    **{"RSTO": "ShAR", "RSTR": "ShAr", "RSTOS0": "SR", "RSTRH": "hr", "SH": "SF", "SHR": "hf"},
}
_STATE, _HANDSHAKE_SHIFT = 15, 4  # the two share one code


def is_conn_log(names: set[str]) -> bool:
    return not _OF_CONN.isdisjoint(names)


def is_other_log(names: set[str]) -> bool:
    """Whether these bare names are those of dns.log, ssl.log or the like."""
    return "ts" in names and not {"uid", "fuid"}.isdisjoint(names) and not is_conn_log(names)


@functools.lru_cache(4096)
def _of_history(history: str) -> int:
    """What each side sent, in order: the originator in capitals, and the responder in lower case."""
    if not re.search("[a-zA-Z]", history):
        return 0
    if re.search("h.*[ADF]|H.*[adf]", history):
        handshake, state = Handshake.COMPLETE, State.CON
    elif re.search("[hH]", history):
        handshake, state = Handshake.SYNACK, State.ACC
    elif re.search("[sS]", history):
        handshake, state = Handshake.SYN, State.CON if re.search("[AD]", history) else State.REQ
    else:
        handshake, state = Handshake.NONE, State.CON
    if re.search("[rR]", history):
        state = State.RST
    elif re.search("[fF]", history):
        state = State.FIN
    return handshake << _HANDSHAKE_SHIFT | state


def read_conn_state(word: str) -> tuple[int, int] | None:
    """The state and the handshake, if this is one of Zeek's states."""
    code = _of_history(_HISTORIES.get(word, ""))
    return (code & _STATE, code >> _HANDSHAKE_SHIFT) if code else None


def _convert(columns: Columns) -> None:
    start = floats(columns, "StartTime")
    columns["StartTime"] = np.where(start > _MILLISECONDS, start / 1000, start)
    duration = floats(columns, "Dur")
    columns["Dur"] = np.where(np.isnan(duration), 0, duration)  # unset for a single packet
    sent, returned = floats(columns, "SrcPkts"), floats(columns, "DstPkts")
    for ours, theirs, packets in ("SrcBytes", "orig_ip_bytes", sent), ("DstBytes", "resp_ip_bytes", returned):
        size = floats(columns, theirs)
        columns[ours] = np.where(size < 0, size, size + ETHERNET_BYTES * packets)

    proto = coded(columns["Proto"], proto_code)
    if (proto == Proto.ICMP).any():  # Zeek has one word for both versions
        ipv6 = pc.match_substring(columns["SrcAddr"], ":").fill_null(False).to_numpy(False)
        proto[(proto == Proto.ICMP) & ipv6] = Proto.ICMP6
    if "ip_proto" in columns:
        proto[floats(columns, "ip_proto") == 132] = Proto.SCTP
    columns["Proto"], tcp = proto, proto == Proto.TCP

    told, flipped = np.zeros(len(proto), np.int8), np.zeros(len(proto), np.bool_)
    if "history" in columns:
        told = coded(columns["history"], _of_history)
        flipped = coded(columns["history"], lambda history: history.startswith("^")) > 0
    if "conn_state" in columns:
        implied = coded(columns["conn_state"], lambda word: _of_history(_HISTORIES.get(word, "")))
        told = np.where(told, told, implied)
    handshake = (told >> _HANDSHAKE_SHIFT) * tcp

    # Zeek makes a likely server the responder, though it spoke first, as a reflector does. Argus does not.
    turned = ((sent == 0) & (returned > 0)) | (flipped & (handshake != Handshake.COMPLETE))
    if turned.any():
        for one, other in _PAIRS:
            first, second = floats(columns, one), floats(columns, other)
            columns[one], columns[other] = np.where(turned, second, first), np.where(turned, first, second)
        src, dst, mask = columns["SrcAddr"], columns["DstAddr"], pa.array(turned)
        columns["SrcAddr"], columns["DstAddr"] = pc.if_else(mask, dst, src), pc.if_else(mask, src, dst)

    # ICMP's ports are its type, and the type of the answer or else its code.
    others = other_states(proto, floats(columns, "Sport"), (sent > 0) & (returned > 0))
    columns["State"], columns["Handshake"] = np.where(tcp, told & _STATE, others), handshake
    columns["Missing"] = np.where(tcp & (told == 0), Missing.STATE, 0).astype(np.int8)


_OWN = {
    **dict.fromkeys(("orig_ip_bytes", "resp_ip_bytes", "ip_proto"), FLOATS),
    **dict.fromkeys(("conn_state", "history", "_path"), WORDS),
}
_RENAMED = {
    "ts": "StartTime",
    "id.orig_h": "SrcAddr",
    "id.orig_p": "Sport",
    "id.resp_h": "DstAddr",
    "id.resp_p": "Dport",
    "proto": "Proto",
    "duration": "Dur",
    "orig_pkts": "SrcPkts",
    "resp_pkts": "DstPkts",
}
_OF_CONN = {bare(name) for name in ("conn_state", "history", "orig_pkts", "orig_ip_bytes")}

CONN = Layout(
    "Zeek's conn.log",
    (*_RENAMED.values(), "orig_ip_bytes", "resp_ip_bytes"),
    _RENAMED,
    _OWN,
    _convert,
    blanks=("", UNSET, "(empty)"),
    flows_are=("_path", "conn"),  # shippers that merge Zeek's logs name each record's
)
