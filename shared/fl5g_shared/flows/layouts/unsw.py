"""UNSW-NB15: Argus's records as that data set changed them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl5g_shared.flows.batch import COUNTS
from fl5g_shared.flows.layouts.argus import FIELD_NAMES
from fl5g_shared.flows.layouts.layout import Columns, Layout, coded, floats
from fl5g_shared.flows.layouts.states import ETHERNET_BYTES


def _convert(columns: Columns) -> None:
    for side, ttl in ("Src", "sTtl"), ("Dst", "dTtl"):
        packets = floats(columns, f"{side}Pkts")
        columns[f"{side}Bytes"] = floats(columns, f"{side}Bytes") + ETHERNET_BYTES * packets
        if ttl in columns:  # blanks were filled with 0
            columns[ttl] = np.where(floats(columns, ttl) == 0, np.nan, floats(columns, ttl))
        columns.pop(f"{side}Win", None)  # cut off at 255
    if "Label" in columns and "Category" in columns:  # the raw files leave a normal flow's category blank
        normal = coded(columns["Label"], lambda word: word.strip() in ("0", "0.0")) > 0
        columns["Category"] = pc.if_else(
            normal, "Normal", pc.cast(columns["Category"], pa.string())
        ).dictionary_encode()


_RENAMED = {"srcip": "SrcAddr", "dstip": "DstAddr", "dsport": "Dport", "attack_cat": "Category"}
_SIGNS = ("attack_cat", "dsport", "ct_state_ttl", "ct_srv_src", "is_sm_ips_ports", "trans_depth", "sinpkt")

UNSW = Layout("UNSW-NB15", ("Proto", *COUNTS), FIELD_NAMES | _RENAMED, convert=_convert, signs=_SIGNS)
