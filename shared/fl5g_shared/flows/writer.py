"""Flows printed as `ra` prints them with the recommended 55 fields."""

from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Proto

MAX_FIXED = 1e11
_INITIAL_TTLS = np.array([32, 64, 128, 256])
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
    return {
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
