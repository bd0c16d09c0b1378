"""Made-up flow records in ra's 55 columns, small enough to reason about."""

import numpy as np

HEADER = (
    "StartTime,LastTime,SrcAddr,Sport,Dir,DstAddr,Dport,Seq,Dur,RunTime,Mean,Sum,Min,Max,Proto,sTos,dTos,sDSb,"
    "dDSb,sTtl,dTtl,sHops,dHops,Cause,TotPkts,SrcPkts,DstPkts,TotBytes,SrcBytes,DstBytes,Offset,sMeanPktSz,"
    "dMeanPktSz,Load,SrcLoad,DstLoad,Loss,SrcLoss,DstLoss,pLoss,SrcGap,DstGap,Rate,SrcRate,DstRate,State,"
    "SrcWin,DstWin,sVid,dVid,SrcTCPBase,DstTCPBase,TcpRtt,SynAck,AckDat"
)
WEB = {
    **{"StartTime": "1700000000.250000", "SrcAddr": "192.0.2.1", "Sport": 40000, "Dir": "   ->"},
    **{"DstAddr": "198.51.100.7", "Dport": 443, "Dur": "0.220961", "Proto": "tcp", "sTtl": 64, "dTtl": 49},
    **{"Cause": "Start", "SrcPkts": 6, "DstPkts": 4, "SrcBytes": 1541, "DstBytes": 1005, "State": "CON"},
    **{"SrcWin": 8064, "DstWin": 8192, "SynAck": "0.059315", "AckDat": "0.000006"},
}
EMPTY_UDP = {
    **{"Proto": "udp", "State": "INT", "Dur": 0, "SrcPkts": 1, "SrcBytes": 42, "DstPkts": 0, "DstBytes": 0},
    **{"sTtl": 63, "dTtl": "", "SrcWin": "", "DstWin": "", "SynAck": 0, "AckDat": 0},
}


def row(**changes):
    return ",".join(str((WEB | changes).get(name, "")) for name in HEADER.split(","))


def text(*rows, header=HEADER):
    return "\n".join([header, *rows, ""]).encode()


def same(one, other):
    return (
        np.array_equal(one.numbers, other.numbers, equal_nan=True)
        and np.array_equal(one.codes, other.codes)
        and one.src.equals(other.src)
        and one.dst.equals(other.dst)
    )
