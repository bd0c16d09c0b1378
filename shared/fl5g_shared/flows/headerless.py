"""Two data sets' files have no header. They are known by a row in which every cell has the right form."""

import re

_UNSW = (
    b"srcip,sport,dstip,dsport,proto,state,dur,sbytes,dbytes,sttl,dttl,sloss,dloss,service,Sload,Dload,Spkts,"
    b"Dpkts,swin,dwin,stcpb,dtcpb,smeansz,dmeansz,trans_depth,res_bdy_len,Sjit,Djit,Stime,Ltime,Sintpkt,Dintpkt,"
    b"tcprtt,synack,ackdat,is_sm_ips_ports,ct_state_ttl,ct_flw_http_mthd,is_ftp_login,ct_ftp_cmd,ct_srv_src,"
    b"ct_srv_dst,ct_dst_ltm,ct_src_ltm,ct_src_dport_ltm,ct_dst_sport_ltm,ct_dst_src_ltm,attack_cat,Label"
)
_UNSW_ROW = (
    rb"(?:\d+(?:\.\d+){3},[\w-]*,){2}[\w/+.-]+,[a-z]+,N,(?:\d+,){6}[a-z\d-]+,N,N,(?:\d+,){10}N,N,"
    rb"\d{10},\d{10},(?:N,){5}[01],(?:\d*,){11}[a-z]*,[01]"
)
_BOT_IOT = (
    b"pkSeqID,stime,flgs,proto,saddr,sport,daddr,dport,pkts,bytes,state,ltime,seq,dur,mean,stddev,smac,dmac,"
    b"sum,min,max,soui,doui,sco,dco,spkts,dpkts,sbytes,dbytes,rate,srate,drate,attack,category,subcategory"
)
_BOT_IOT_ROW = (
    rb"\d+,\d{10}(?:\.\d+)?,[^,]*,[\w-]+,(?:[\da-f]*[.:][\da-f.:]+,[\w-]*,){2}\d+,\d+,[a-z]+,\d{10}(?:\.\d+)?,"
    rb"\d+,N,N,N,,,N,N,N,,,,,(?:\d+,){4}N,N,N,[01],[a-z]+,\w+"
)
_NUMBER = rb"\d[\d.e+-]*+"  # N above
_ROWS = {
    names: re.compile(row.replace(b"N", _NUMBER), re.IGNORECASE)
    for names, row in ((_UNSW, _UNSW_ROW), (_BOT_IOT, _BOT_IOT_ROW))
}
_LONGEST_ROW = 1000


def implied_header(line: bytes) -> bytes | None:
    """The header to go above this line."""
    cells = line[:_LONGEST_ROW].removeprefix(b"\xef\xbb\xbf").translate(None, b' "\r\n')
    mark = max(b",", b";", b"\t", b"|", key=cells.count)
    cells = cells.rstrip(mark).replace(b",", b"." if mark != b"," else b",").replace(mark, b",")
    cells = re.sub(rb"(?<![^,])(\d+)\.0(?![^,])", rb"\1", cells)  # as pandas writes whole numbers
    return next((names.replace(b",", mark) for names, row in _ROWS.items() if row.fullmatch(cells)), None)
