"""Generated flows printed as `ra` would print them, with something plausible in every column."""

from typing import Any, BinaryIO

import numpy as np
import pyarrow.compute as pc

from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Proto
from fl5g_shared.flows.writer import fixed, ra_columns, whole, write_columns

ROWS_AT_A_TIME = 65_536
RECORD_BYTES = 128  # a typical step of Offset


def write_csv(flows: Flows, file: BinaryIO, header: bool = True, labels: bool = False) -> None:
    """`labels` adds `Class`."""
    for start in range(0, max(len(flows), 1), ROWS_AT_A_TIME):
        piece = flows.take(slice(start, start + ROWS_AT_A_TIME))
        columns = ra_columns(piece) | _filled_in(piece, start)
        if labels:
            columns["Class"] = piece.labelled(piece.label).to_arrow()["Class"]
        write_columns(columns, file, header and not start)


def _filled_in(flows: Flows, first_row: int) -> dict[str, Any]:
    number = np.arange(first_row + 1, first_row + 1 + len(flows), dtype=np.float64)
    tcp, answered = flows.proto == Proto.TCP, flows["DstPkts"] > 0
    ttl, nothing = {"s": flows["sTtl"], "d": flows["dTtl"]}, np.zeros(len(flows))
    in_tcp = {"Src": np.where(tcp, 0, np.nan), "Dst": np.where(tcp & answered, 0, np.nan)}
    return {
        "Dir": pc.if_else(answered & ~tcp, "  <->", "   ->"),
        "Seq": whole(number),
        **{f"{side}Tos": whole(ttl[side] * 0) for side in ttl},
        **{f"{side}DSb": pc.if_else(np.isnan(ttl[side]), "", "cs0") for side in ttl},
        "Offset": whole(number * RECORD_BYTES),
        **dict.fromkeys(("Loss", "SrcLoss", "DstLoss"), whole(nothing)),
        "pLoss": fixed(nothing),
        **dict.fromkeys(("SrcGap", "DstGap"), whole(in_tcp["Src"])),
        **{f"{side}TCPBase": whole(in_tcp[side] + number * 2_654_435_761 % 2**32) for side in in_tcp},
    }
