"""The `live` profile: what the model sees of a flow, in training and in the stream alike.

Addresses, ports, times and Argus's bookkeeping play no part. TTL mostly names the machine that sent a flow,
so it counts only for unanswered datagrams and bare headers, where little else marks Nmap's probes.

What a record's format could not say is ABSENT, which no measured value is.
"""

import itertools
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.flows.batch import MEASURES, Flows
from fl5g_shared.flows.schema import Cause, Handshake, Missing, Proto, State

Matrix = NDArray[np.float32]

_QUANTITIES = (
    *("log_duration", "log_src_packets", "log_dst_packets", "log_src_size", "log_dst_size"),
    *("log_probe_hops", "log_src_payload", "log_src_window", "log_dst_window", "log_syn_ack", "log_ack_data"),
    *("small_src_size", "small_dst_size", "usual_src_window", "usual_dst_window", "radio_ack_data"),
)
_PROTOS = {"tcp": {Proto.TCP}, "udp": {Proto.UDP}, "icmp": {Proto.ICMP, Proto.ICMP6}}
_STATES = {
    "unanswered": {State.REQ, State.INT},
    "accepted": {State.ACC},
    "connected": {State.CON},
    "finished": {State.FIN, State.CLO},
    "reset": {State.RST},
    "query": {State.ECO, State.TST},
}
FEATURES = (*_QUANTITIES, *_PROTOS, *_STATES, "continued")

MAX_MEASURE = 1e12
MAX_PROBE_SIZE = 61  # a bare IPv4 header padded to Ethernet's minimum, and less than any IPv6 packet
LINUX_TTL = 64
ACK_SIZE = 66  # Ethernet, IPv4, and TCP with timestamps
STATUS_INTERVAL = 5.0  # seconds, after which Argus cuts a record
ABSENT = -1.0

_DUR, _SRC_PKTS, _, _SRC_SIZE, _DST_SIZE, _HOPS, _PAYLOAD, _SRC_WIN, _DST_WIN, _SYN_ACK, _ACK_DAT = range(11)
_PKTS, _SIZES, _WINDOWS = slice(1, 3), slice(3, 5), slice(7, 9)
_MIRROR = [MEASURES.index(name) for name in ("Dur", "DstPkts", "SrcPkts", "DstBytes", "SrcBytes", "dTtl")]
_LOGS = len(MEASURES)
_UNITS = np.array([[1000 if name in ("Dur", "SynAck", "AckDat") else 1] for name in MEASURES], np.float32)

# A logarithm blurs differences of a few bytes or milliseconds, so these ranges are also given clipped.
_CLIPPED = np.array([_SRC_SIZE, _DST_SIZE, _SRC_WIN, _DST_WIN, _ACK_DAT])
_LOW = np.array([[40], [40], [49152], [61440], [5]], np.float32)
_HIGH = np.array([[90], [90], [69632], [69632], [35]], np.float32)

_TEMPLATES = np.array(
    [
        [0] * len(_QUANTITIES)
        + [proto in group for group in _PROTOS.values()]
        + [state in group for group in _STATES.values()]
        + [cause == Cause.STATUS]
        for proto, state, cause in itertools.product(Proto, State, Cause)
    ],
    np.float32,
)
_STATE_COUNT, _CAUSE_COUNT = np.int16(len(State)), np.int16(len(Cause))
_ZERO, _ONE, _UDP = np.float32(0), np.float32(1), np.int8(Proto.UDP)

# A clipped value is left at the low end of its range, which ABSENT would stretch.
_MARKS = {
    Missing.TTL: ("log_probe_hops",),
    Missing.WINDOW: ("log_src_window", "log_dst_window"),
    Missing.TIMING: ("log_syn_ack",),
    Missing.STATE: tuple(_STATES),
    Missing.CAUSE: ("continued",),
    Missing.SPLIT: ("log_dst_packets", "log_dst_size"),
    Missing.DURATION: ("log_duration",),
}
_MARKED = np.array(
    [
        [any(groups & group and name in names for group, names in _MARKS.items()) for name in FEATURES]
        for groups in range(2 ** len(Missing))
    ]
)
# In place of the handshake's second half, by `Handshake`. Times could not tell NONE from SYN either.
_STEPS = np.array([0, 1, 1, 2, 3], np.float32) * np.float32(ABSENT)


def features(flows: Flows) -> Matrix:
    """A finite row for each flow, which depends on that flow alone. A blank cell counts as 0."""
    return _of_partial(flows) if np.count_nonzero(flows.missing) else _of_whole(flows)


def _of_whole(flows: Flows) -> Matrix:
    template = (flows.proto * _STATE_COUNT + flows.state) * _CAUSE_COUNT + flows.cause
    x: Matrix = _TEMPLATES.take(template, axis=0)
    x[:, : len(_QUANTITIES)] = _quantities(flows).T
    return x


def _of_partial(flows: Flows) -> Matrix:
    """The features of flows of which some lack groups of columns."""
    flows = replace(flows, numbers=flows.numbers[:_LOGS].clip(0, MAX_MEASURE))
    untimed, uncut, unsplit = (
        flows.missing & group.value != 0 for group in (Missing.TIMING, Missing.CAUSE, Missing.SPLIT)
    )
    tcp = flows.proto == Proto.TCP
    step = flows.handshake * (untimed & tcp)
    np.copyto(flows["SynAck"], step >= Handshake.SYNACK, where=untimed)  # so the ends and windows are trusted
    np.copyto(flows["AckDat"], 0, where=untimed)
    if unsplit.any():  # only the totals are known, however the reader shared them out
        for unit in "Pkts", "Bytes":
            flows[f"Src{unit}"][:] += flows[f"Dst{unit}"] * unsplit
            flows[f"Dst{unit}"][:] *= ~unsplit
    _shorten(flows, np.flatnonzero(uncut & (flows["Dur"] > STATUS_INTERVAL)))

    x = _of_whole(flows)
    x[:, _ACK_DAT] += _STEPS.take(step)
    doubtful_windows = untimed & (step == Handshake.UNTOLD)
    groups = flows.missing | doubtful_windows * np.int8(Missing.WINDOW)
    np.copyto(x, ABSENT, where=_MARKED.take(groups, axis=0))
    return x


def _shorten(flows: Flows, rows: NDArray[np.intp]) -> None:
    """Turn these records, in place, into their average STATUS_INTERVAL of those that hold a packet."""
    share = STATUS_INTERVAL / flows["Dur"][rows]
    flows["Dur"][rows] = STATUS_INTERVAL
    for side in "Src", "Dst":
        packets = flows[f"{side}Pkts"][rows]
        kept = np.minimum(np.ceil(packets * share), packets)
        flows[f"{side}Pkts"][rows] = kept
        flows[f"{side}Bytes"][rows] *= kept / np.maximum(packets, 1)


def _quantities(flows: Flows) -> Matrix:
    """A row for each of _QUANTITIES. Each of MEASURES is turned, in place, into the quantity of its row."""
    quantities = np.empty((len(_QUANTITIES), len(flows)), np.float32)
    rows, clipped = quantities[:_LOGS], quantities[_LOGS:]
    zeros = np.zeros(len(flows), np.float32)  # fmax is five times as quick with these as with one 0
    flows.numbers[:_LOGS].clip(0, MAX_MEASURE, out=rows)
    np.fmax(rows, zeros, out=rows)
    rows *= _UNITS

    # With no handshake to go by, ra may swap the two ends, and its windows are unscaled or stray memory.
    handshake = rows[_SYN_ACK] > _ZERO
    rows[_WINDOWS] *= handshake
    swapped = np.logical_not(np.logical_or(handshake, rows[_SRC_PKTS])).nonzero()[0]
    if len(swapped):
        rows[: len(_MIRROR), swapped] = rows[np.ix_(_MIRROR, swapped)]

    packets, sizes = rows[_PKTS], rows[_SIZES]
    np.fmax(rows[_SRC_SIZE] - ACK_SIZE * packets[0], zeros, out=rows[_PAYLOAD])
    sizes /= np.fmax(packets, _ONE)
    probe = (packets[1] == _ZERO) & ((sizes[0] <= MAX_PROBE_SIZE) | (flows.proto == _UDP))
    np.fmax((LINUX_TTL - rows[_HOPS]) * probe, zeros, out=rows[_HOPS])

    rows.take(_CLIPPED, axis=0).clip(_LOW, _HIGH, out=clipped)
    np.log1p(rows, out=rows)
    return quantities
