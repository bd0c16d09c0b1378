"""UNSW-NB15: Argus's records as that data set changed them."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl5g_shared.flows.batch import COUNTS
from fl5g_shared.flows.layouts.argus import FIELD_NAMES
from fl5g_shared.flows.layouts.layout import Columns, Layout, coded, floats
from fl5g_shared.flows.layouts.states import ETHERNET_BYTES

# The four raw files have no header.
_RAW_NAMES = (
    b"srcip,sport,dstip,dsport,proto,state,dur,sbytes,dbytes,sttl,dttl,sloss,dloss,service,Sload,Dload,Spkts,"
    b"Dpkts,swin,dwin,stcpb,dtcpb,smeansz,dmeansz,trans_depth,res_bdy_len,Sjit,Djit,Stime,Ltime,Sintpkt,Dintpkt,"
    b"tcprtt,synack,ackdat,is_sm_ips_ports,ct_state_ttl,ct_flw_http_mthd,is_ftp_login,ct_ftp_cmd,ct_srv_src,"
    b"ct_srv_dst,ct_dst_ltm,ct_src_ltm,ct_src_dport_ltm,ct_dst_sport_ltm,ct_dst_src_ltm,attack_cat,Label"
)
_RAW_ROW = re.compile(
    rb"(?i)(?:\d+(?:\.\d+){3},[\w-]*,){2}[\w/+.-]+,[a-z]+,N,(?:\d+,){6}[a-z\d-]+,N,N,(?:\d+,){10}N,N,"
    rb"\d{10},\d{10},(?:N,){5}[01],(?:\d*,){11}[a-z]*,[01]".replace(b"N", rb"\d[\d.e+-]*")
)
_MAX_RAW_ROW = 1000


def raw_header(line: bytes) -> bytes | None:
    """The header to go above this line, if each of its 49 cells is as in the raw files."""
    cells = line[:_MAX_RAW_ROW].removeprefix(b"\xef\xbb\xbf").translate(None, b' "')
    for mark in b",", b";", b"\t", b"|":
        if _RAW_ROW.fullmatch(cells.rstrip(mark).replace(mark, b",")):
            return _RAW_NAMES.replace(b",", mark)
    return None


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
