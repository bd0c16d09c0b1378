"""Flows printed as `ra` prints them with the recommended 55 fields."""

from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Proto, State

MAX_FIXED = 1e11
_INITIAL_TTLS = np.array([32, 64, 128, 256])
_NAMED_CODE_POINTS = {
    **{8 * rank: f"cs{rank}" for rank in range(8)},
    **{8 * rank + 2 * drop: f"af{rank}{drop}" for rank in range(1, 5) for drop in range(1, 4)},
    46: "ef",
}
_CODE_POINTS = pa.array([_NAMED_CODE_POINTS.get(point, str(point)) for point in range(64)])
_ICMP_ERRORS = {  # by type; the rest are "UR", for unreachable
    **{(Proto.ICMP, kind): name for kind, name in {4: "SRC", 5: "RED", 11: "TXD", 12: "PAR"}.items()},
    **{(Proto.ICMP6, kind): name for kind, name in {2: "PTB", 3: "TXD", 4: "PAR"}.items()},
}
_OPTIONS = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")

Numbers = NDArray[np.float64]


def write_columns(columns: Mapping[str, Any], file: BinaryIO, header: bool) -> None:
    if header:
        file.write(",".join(columns).encode() + b"\n")
    text = pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.table(columns), text, _OPTIONS)
    file.write(text.getvalue())


def ra_columns(flows: Flows) -> dict[str, Any]:
    """What the flows hold, and what follows from it. Any other column is blank."""
    named, seconds, blank = flows.to_arrow(), flows["Dur"], pa.nulls(len(flows), pa.string())
    packets = {"": flows["SrcPkts"] + flows["DstPkts"], "Src": flows["SrcPkts"], "Dst": flows["DstPkts"]}
    volume = {"": flows["SrcBytes"] + flows["DstBytes"], "Src": flows["SrcBytes"], "Dst": flows["DstBytes"]}
    size = {side: volume[side] / np.maximum(packets[side], 1) for side in packets}
    rate = {
        side: np.maximum(packets[side] - 1, 0) / np.where(seconds > 0, seconds, np.inf) for side in packets
    }
    ttl = {"s": flows["sTtl"], "d": flows["dTtl"]}
    columns = {
        "StartTime": fixed(flows["StartTime"]),
        "LastTime": fixed(flows["StartTime"] + seconds),
        "SrcAddr": flows.src,
        "Sport": _port(flows, "Sport"),
        "Dir": blank,
        "DstAddr": flows.dst,
        "Dport": _port(flows, "Dport"),
        "Seq": blank,
        **dict.fromkeys(("Dur", "RunTime", "Mean", "Sum", "Min", "Max"), fixed(seconds)),
        "Proto": named["Proto"],
        **dict.fromkeys(("sTos", "dTos", "sDSb", "dDSb"), blank),
        **{f"{side}Ttl": whole(ttl[side]) for side in ttl},
        **{
            f"{side}Hops": whole(_INITIAL_TTLS[_INITIAL_TTLS[:-1].searchsorted(t)] - t)
            for side, t in ttl.items()
        },
        "Cause": named["Cause"],
        **{f"{side or 'Tot'}Pkts": whole(packets[side]) for side in packets},
        **{f"{side or 'Tot'}Bytes": whole(volume[side]) for side in volume},
        "Offset": blank,
        "sMeanPktSz": fixed(size["Src"]),
        "dMeanPktSz": fixed(size["Dst"]),
        **{f"{side}Load": fixed(8 * rate[side] * size[side]) for side in rate},
        **dict.fromkeys(("Loss", "SrcLoss", "DstLoss", "pLoss", "SrcGap", "DstGap"), blank),
        **{f"{side}Rate": fixed(rate[side]) for side in rate},
        "State": named["State"],
        **{name: whole(flows[name]) for name in ("SrcWin", "DstWin")},
        **dict.fromkeys(("sVid", "dVid", "SrcTCPBase", "DstTCPBase"), blank),
        "TcpRtt": fixed(flows["SynAck"] + flows["AckDat"]),
        **{name: fixed(flows[name]) for name in ("SynAck", "AckDat")},
    }
    return columns if flows.details is None else columns | _from_packets(flows, flows.details, named)


def _from_packets(flows: Flows, details: pa.RecordBatch, named: pa.RecordBatch) -> dict[str, Any]:
    """What the meter knows besides. A protocol without a name here has its number."""
    state = pc.if_else(flows.state == State.OTHER, "", named["State"].cast(pa.string()))
    for (proto, kind), name in _ICMP_ERRORS.items():
        state = pc.if_else((flows.proto == proto) & (flows["Sport"] % 256 == kind), name, state)
    number = details["ProtoNumber"].cast(pa.string())
    return {
        **{name: details[name] for name in ("Dir", "sTos", "dTos", "SrcTCPBase", "DstTCPBase")},
        **{f"{side}DSb": _CODE_POINTS.take(pc.shift_right(details[f"{side}Tos"], 2)) for side in "sd"},
        "Proto": pc.if_else(flows.proto == Proto.OTHER, number, named["Proto"].cast(pa.string())),
        "State": state,
    }


def whole(values: Numbers) -> pa.Array:
    return pa.array(np.rint(np.nan_to_num(values)).astype(np.int64), mask=np.isnan(values))


def fixed(values: Numbers) -> pa.Array:
    """Six decimal places, by way of Arrow's decimals, which print far faster than Python formats."""
    return whole(np.minimum(values, MAX_FIXED) * 1e6).view(pa.decimal64(18, 6)).cast(pa.string())


def _port(flows: Flows, name: str) -> pa.Array:
    """`ra` prints ICMP's type, code and identifier where the ports go, in hexadecimal."""
    ports, icmp = flows[name], (flows.proto == Proto.ICMP) & ~np.isnan(flows[name])
    distinct, places = np.unique(ports[icmp], return_inverse=True)
    spelt = pa.array([f"0x{int(port):04x}" for port in distinct], pa.string()).take(places)
    return pc.replace_with_mask(whole(ports).cast(pa.string()), icmp, spelt)
