"""From the table's slices to flow records, as `ra` shows them."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl5g_shared.compiled import in_place
from fl5g_shared.flows.batch import CODES, NUMBERS, TUNNEL, Flows
from fl5g_shared.flows.layouts.states import ICMP6_STATES, ICMP_STATES
from fl5g_shared.flows.schema import UNLABELLED, Cause, Proto, State
from fl5g_shared.meter.addresses import as_text
from fl5g_shared.meter.packets import DOWNLINK, UPLINK
from fl5g_shared.meter.table import (
    CONTINUED,
    ESTABLISHED,
    ICMP,
    ICMP6,
    PORTS,
    REVERSED,
    SAW_FIN,
    SAW_RST,
    SAW_SYN,
    SAW_SYN_ACK,
    SECOND,
    STRAY_FRAGMENT,
    TCP,
    TUNNELLED,
    UDP,
    Records,
    Slices,
)

_DUR, _PKTS, _BYTES, _TTL, _WIN, _SYN_ACK, _ACK_DAT, _START, _SPORT, _DPORT = map(
    NUMBERS.index,
    ("Dur", "SrcPkts", "SrcBytes", "sTtl", "SrcWin", "SynAck", "AckDat", "StartTime", "Sport", "Dport"),
)
_PROTOS = np.zeros(256, np.int8)
_PROTOS[[TCP, UDP, ICMP, ICMP6, 132]] = Proto.TCP, Proto.UDP, Proto.ICMP, Proto.ICMP6, Proto.SCTP
_DIRECTIONS = pa.array(["->", "<-", "<->", "?>", "<?", "<?>"])


def as_flows(slices: Slices, details: bool = False) -> Flows:
    size = len(slices.flows)
    numbers, codes = np.empty((len(NUMBERS), size)), np.zeros((len(CODES), size), np.int8)
    addresses, tunnelled = np.empty((2, size, 2), np.uint64), np.empty(size, np.bool_)
    _fill(slices.flows, slices.ends, numbers, codes, addresses, tunnelled)
    return Flows(
        numbers,
        codes,
        as_text(addresses[0]),
        as_text(addresses[1]),
        tunnels=_tunnels(slices.tunnels, tunnelled) if tunnelled.any() else None,
        details=_details(slices) if details else None,
    )


def _tunnels(tunnels: Records, known: NDArray[np.bool_]) -> pa.RecordBatch:
    size = len(tunnels)
    addresses, teid = np.empty((2, size, 2), np.uint64), np.empty(size, np.uint32)
    qfi, direction = np.empty((2, size), np.int8)
    _split_tunnels(tunnels, addresses, teid, qfi, direction)
    valid, uplink = _bits(known), direction == UPLINK
    columns = [
        as_text(addresses[0], valid),
        as_text(addresses[1], valid),
        pa.Array.from_buffers(pa.uint32(), size, [valid, pa.py_buffer(teid)]),
        pa.Array.from_buffers(pa.uint8(), size, [_bits(known & (qfi >= 0)), pa.py_buffer(qfi)]),
        pa.Array.from_buffers(
            pa.bool_(), size, [_bits(known & (uplink | (direction == DOWNLINK))), _bits(uplink)]
        ),
    ]
    return pa.RecordBatch.from_arrays(columns, schema=TUNNEL)


def _bits(mask: NDArray[np.bool_]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(mask, bitorder="little"))


def _details(slices: Slices) -> pa.RecordBatch:
    """Columns of ra's that no model reads, and the protocol's number."""
    seen, proto = slices.flows["seen"], (slices.flows["rest"] >> 32).astype(np.uint8)
    first = 2 * np.arange(len(seen)) + (seen & REVERSED > 0)
    src, dst, tcp = slices.ends[first], slices.ends[first ^ 1], proto == TCP
    arrow = np.where(dst["packets"] == 0, 0, np.where(src["packets"] == 0, 1, 2))
    arrow = np.where(tcp, np.where(seen & (SAW_SYN | SAW_SYN_ACK), 0, arrow + 3), arrow)
    return pa.record_batch(
        {
            "ProtoNumber": proto,
            "Dir": _DIRECTIONS.take(arrow),
            "sTos": pa.array(src["tos"].copy(), mask=~src["sent"]),
            "dTos": pa.array(dst["tos"].copy(), mask=~dst["sent"]),
            "SrcTCPBase": pa.array(src["base"].copy(), mask=~(tcp & src["sent"])),
            "DstTCPBase": pa.array(dst["base"].copy(), mask=~(tcp & dst["sent"])),
        }
    )


@in_place
def _fill(
    flows: Records,
    ends: Records,
    numbers: NDArray[np.float64],
    codes: NDArray[np.int8],
    addresses: NDArray[np.uint64],
    tunnelled: NDArray[np.bool_],
) -> None:
    for row in range(len(flows)):
        flow = flows[row]
        seen, rest = flow["seen"], flow["rest"]
        proto, first = rest >> 32 & 255, 1 if seen & REVERSED else 0
        src, dst = ends[2 * row + first], ends[2 * row + 1 - first]
        addresses[first, row, 0], addresses[first, row, 1] = flow["src_high"], flow["src_low"]
        addresses[1 - first, row, 0], addresses[1 - first, row, 1] = flow["dst_high"], flow["dst_low"]
        for side in range(2):
            end = dst if side else src
            numbers[_PKTS + side, row], numbers[_BYTES + side, row] = end["packets"], end["bytes"]
            numbers[_TTL + side, row] = end["ttl"] if end["sent"] else np.nan
            shown = proto == TCP and end["packets"] > 0 and src["packets"] > 0
            numbers[_WIN + side, row] = end["window"] << end["scale"] if shown else np.nan
        numbers[_START, row] = flow["start"] / SECOND
        numbers[_DUR, row] = (flow["last"] - flow["start"]) / SECOND
        numbers[_SYN_ACK, row], numbers[_ACK_DAT, row] = flow["syn_ack"] / SECOND, flow["ack_data"] / SECOND
        numbers[_SPORT + first, row], numbers[_DPORT - first, row] = _ports(flow, proto)
        codes[0, row] = _PROTOS[proto]
        codes[1, row] = _state(flow, proto, src["packets"], dst["packets"])
        codes[2, row] = Cause.STATUS.value if seen & CONTINUED else Cause.START.value
        codes[3, row] = UNLABELLED
        tunnelled[row] = seen & TUNNELLED


@in_place
def _ports(flow: Any, proto: int) -> tuple[float, float]:
    rest = flow["rest"]
    high, low = rest >> 16 & 0xFFFF, rest & 0xFFFF
    if rest & PORTS:
        return float(high), float(low)
    if rest & STRAY_FRAGMENT:
        return 0.0, 0.0
    if (
        proto == ICMP
    ):  # Argus shows a ping's identifier, or the port that was unreachable, with its bytes swapped
        name = high if flow["icmp_type"] in (0, 8) else low
        return float(flow["icmp_code"] << 8 | flow["icmp_type"]), float((name & 255) << 8 | name >> 8)
    if proto == ICMP6:
        return float(flow["icmp_type"]), float(flow["icmp_code"])
    return np.nan, np.nan


@in_place
def _state(flow: Any, proto: int, sent: int, received: int) -> int:
    seen = flow["seen"]
    if not flow["rest"] & STRAY_FRAGMENT:
        if proto == TCP:
            return _tcp_state(seen)
        if proto in (ICMP, ICMP6):
            return int((ICMP_STATES if proto == ICMP else ICMP6_STATES)[flow["icmp_type"]])
    if sent and received:
        return State.CON.value
    if not seen & CONTINUED:
        return State.INT.value
    return State.REQ.value if sent else State.RSP.value


@in_place
def _tcp_state(seen: int) -> int:
    if seen & SAW_RST:
        return State.RST.value
    if seen & SAW_FIN:
        return State.FIN.value
    if seen & ESTABLISHED:
        return State.CLO.value if seen & REVERSED else State.CON.value  # ra's word, though it is open
    return State.ACC.value if seen & SAW_SYN_ACK else State.REQ.value


@in_place
def _split_tunnels(
    tunnels: Records,
    addresses: NDArray[np.uint64],
    teid: NDArray[np.uint32],
    qfi: NDArray[np.int8],
    direction: NDArray[np.int8],
) -> None:
    for row in range(len(tunnels)):
        tunnel = tunnels[row]
        addresses[0, row, 0], addresses[0, row, 1] = tunnel["src_high"], tunnel["src_low"]
        addresses[1, row, 0], addresses[1, row, 1] = tunnel["dst_high"], tunnel["dst_low"]
        teid[row], qfi[row], direction[row] = tunnel["teid"], tunnel["qfi"], tunnel["direction"]
