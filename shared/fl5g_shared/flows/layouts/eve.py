"""The `flow` events in Suricata's EVE log: one for each flow, written once it has timed out."""

import re

import numpy as np

from fl5g_shared.flows.layouts.layout import FLOATS, WORDS, Columns, Layout, coded, floats
from fl5g_shared.flows.layouts.states import other_states, tcp_states
from fl5g_shared.flows.schema import Handshake, Missing, Proto, State, proto_code


def _flags(text: str) -> int:
    """Two hexadecimal digits, without the bits of ECN."""
    return int(text, 16) & 0x3F if re.fullmatch("[0-9a-fA-F]{1,2}", text) else 0


def _convert(columns: Columns) -> None:
    columns["Dur"] = np.round(floats(columns, "EndTime") - floats(columns, "StartTime"), 6).clip(0)
    proto = columns["Proto"] = coded(columns["Proto"], proto_code)
    sent, returned = (
        coded(columns[name], _flags) if name in columns else np.zeros_like(proto)
        for name in ("tcp.tcp_flags_ts", "tcp.tcp_flags_tc")
    )
    state, handshake = tcp_states(sent, returned)
    # Suricata keeps flags only for a session that it follows, and by default it follows none without a SYN.
    tcp = proto == Proto.TCP
    untold = tcp & (sent | returned == 0)
    state[untold], handshake[~tcp] = State.OTHER, Handshake.UNTOLD
    icmp_type = floats(columns, "icmp_type") if "icmp_type" in columns else np.full(len(proto), np.nan)
    answered = (floats(columns, "SrcPkts") > 0) & (floats(columns, "DstPkts") > 0)
    columns["State"] = np.where(tcp, state, other_states(proto, icmp_type, answered))
    columns["Handshake"], columns["Missing"] = handshake, np.where(untold, Missing.STATE, 0).astype(np.int8)


_NEEDED = {
    "flow.start": "StartTime",
    "flow.end": "EndTime",
    "src_ip": "SrcAddr",
    "dest_ip": "DstAddr",
    "proto": "Proto",
    "flow.pkts_toserver": "SrcPkts",
    "flow.pkts_toclient": "DstPkts",
    "flow.bytes_toserver": "SrcBytes",  # of whole frames, as Argus's are
    "flow.bytes_toclient": "DstBytes",
}

FLOW = Layout(
    "Suricata's EVE",
    tuple(_NEEDED.values()),
    _NEEDED | {"src_port": "Sport", "dest_port": "Dport"},
    {
        **dict.fromkeys(("EndTime", "icmp_type"), FLOATS),
        **dict.fromkeys(("event_type", "tcp.tcp_flags_ts", "tcp.tcp_flags_tc"), WORDS),
    },
    _convert,
    flows_are=("event_type", "flow"),
    some_lack=Missing.STATE,
)
