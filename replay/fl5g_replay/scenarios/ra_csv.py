"""Flows printed as `ra` prints them with the recommended 55 fields."""

from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Proto

ROWS_AT_A_TIME = 65_536
RECORD_BYTES = 128  # a typical step of Offset
MAX_FIXED = 1e11
_INITIAL_TTLS = np.array([32, 64, 128, 256])
_OPTIONS = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")

Numbers = NDArray[np.float64]


def write_csv(flows: Flows, file: BinaryIO, header: bool = True, labels: bool = False) -> None:
    """Columns that `Flows` lacks are worked out from the rest, or filled in. `labels` adds `Class`."""
    for start in range(0, max(len(flows), 1), ROWS_AT_A_TIME):
        columns = _columns(flows.take(slice(start, start + ROWS_AT_A_TIME)), start, labels)
        if header and not start:
            file.write(",".join(columns).encode() + b"\n")
        text = pa.BufferOutputStream()
        pyarrow.csv.write_csv(pa.table(columns), text, _OPTIONS)
        file.write(text.getvalue())


def _columns(flows: Flows, first_row: int, labels: bool) -> dict[str, Any]:
    named = flows.labelled(flows.label).to_arrow()
    number = np.arange(first_row + 1, first_row + 1 + len(flows), dtype=np.float64)
    tcp, answered, seconds = flows.proto == Proto.TCP, flows["DstPkts"] > 0, flows["Dur"]
    packets = {"": flows["SrcPkts"] + flows["DstPkts"], "Src": flows["SrcPkts"], "Dst": flows["DstPkts"]}
    volume = {"": flows["SrcBytes"] + flows["DstBytes"], "Src": flows["SrcBytes"], "Dst": flows["DstBytes"]}
    size = {side: volume[side] / np.maximum(packets[side], 1) for side in packets}
    rate = {
        side: np.maximum(packets[side] - 1, 0) / np.where(seconds > 0, seconds, np.inf) for side in packets
    }
    ttl, nothing = {"s": flows["sTtl"], "d": flows["dTtl"]}, np.zeros(len(flows))
    in_tcp = {"Src": np.where(tcp, 0, np.nan), "Dst": np.where(tcp & answered, 0, np.nan)}
    return {
        "StartTime": _fixed(flows["StartTime"]),
        "LastTime": _fixed(flows["StartTime"] + seconds),
        "SrcAddr": flows.src,
        "Sport": _port(flows, "Sport"),
        "Dir": pc.if_else(answered & ~tcp, "  <->", "   ->"),
        "DstAddr": flows.dst,
        "Dport": _port(flows, "Dport"),
        "Seq": _whole(number),
        **dict.fromkeys(("Dur", "RunTime", "Mean", "Sum", "Min", "Max"), _fixed(seconds)),
        "Proto": named["Proto"],
        **{f"{side}Tos": _whole(ttl[side] * 0) for side in ttl},
        **{f"{side}DSb": pc.if_else(np.isnan(ttl[side]), "", "cs0") for side in ttl},
        **{f"{side}Ttl": _whole(ttl[side]) for side in ttl},
        **{
            f"{side}Hops": _whole(_INITIAL_TTLS[_INITIAL_TTLS[:-1].searchsorted(t)] - t)
            for side, t in ttl.items()
        },
        "Cause": named["Cause"],
        **{f"{side or 'Tot'}Pkts": _whole(packets[side]) for side in packets},
        **{f"{side or 'Tot'}Bytes": _whole(volume[side]) for side in volume},
        "Offset": _whole(number * RECORD_BYTES),
        "sMeanPktSz": _fixed(size["Src"]),
        "dMeanPktSz": _fixed(size["Dst"]),
        **{f"{side}Load": _fixed(8 * rate[side] * size[side]) for side in rate},
        **dict.fromkeys(("Loss", "SrcLoss", "DstLoss"), _whole(nothing)),
        "pLoss": _fixed(nothing),
        **dict.fromkeys(("SrcGap", "DstGap"), _whole(in_tcp["Src"])),
        **{f"{side}Rate": _fixed(rate[side]) for side in rate},
        "State": named["State"],
        **{name: _whole(flows[name]) for name in ("SrcWin", "DstWin")},
        **dict.fromkeys(("sVid", "dVid"), _whole(nothing + np.nan)),
        **{f"{side}TCPBase": _whole(in_tcp[side] + number * 2_654_435_761 % 2**32) for side in in_tcp},
        "TcpRtt": _fixed(flows["SynAck"] + flows["AckDat"]),
        **{name: _fixed(flows[name]) for name in ("SynAck", "AckDat")},
        **({"Class": named["Class"]} if labels else {}),
    }


def _whole(values: Numbers) -> pa.Array:
    return pa.array(np.rint(np.nan_to_num(values)).astype(np.int64), mask=np.isnan(values))


def _fixed(values: Numbers) -> pa.Array:
    """Six decimal places, by way of Arrow's decimals, which print far faster than Python formats."""
    return _whole(np.minimum(values, MAX_FIXED) * 1e6).view(pa.decimal64(18, 6)).cast(pa.string())


def _port(flows: Flows, name: str) -> pa.Array:
    """`ra` prints ICMP's type, code and identifier where the ports go, in hexadecimal."""
    ports, icmp = flows[name], (flows.proto == Proto.ICMP) & ~np.isnan(flows[name])
    distinct, places = np.unique(ports[icmp], return_inverse=True)
    spelt = pa.array([f"0x{int(port):04x}" for port in distinct], pa.string()).take(places)
    return pc.replace_with_mask(_whole(ports).cast(pa.string()), icmp, spelt)
