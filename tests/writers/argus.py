"""Flows as the data sets that were made with Argus print them."""

import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fl5g_shared.flows.schema import Cause, Proto, State
from fl5g_shared.flows.writer import fixed, whole

COUNTS = ("SrcPkts", "DstPkts", "SrcBytes", "DstBytes")
UNSW_NAMES = (
    "srcip,sport,dstip,dsport,proto,state,dur,sbytes,dbytes,sttl,dttl,sloss,dloss,service,Sload,Dload,Spkts,"
    "Dpkts,swin,dwin,stcpb,dtcpb,smeansz,dmeansz,trans_depth,res_bdy_len,Sjit,Djit,Stime,Ltime,Sintpkt,Dintpkt,"
    "tcprtt,synack,ackdat,is_sm_ips_ports,ct_state_ttl,ct_flw_http_mthd,is_ftp_login,ct_ftp_cmd,ct_srv_src,"
    "ct_srv_dst,ct_dst_ltm,ct_src_ltm,ct_src_dport_ltm,ct_dst_sport_ltm,ct_dst_src_ltm,attack_cat,Label"
)


def merged(flows, span):
    """One record for each connection and `span` seconds, in order of start. Without addresses, no merging."""
    if not len(flows) or np.isnan(flows["StartTime"]).any():
        return flows
    src, dst = (one.dictionary_encode().indices.to_numpy() for one in (flows.src, flows.dst))
    ports = np.nan_to_num(flows["Sport"]) * 65536 + np.nan_to_num(flows["Dport"]) + flows.proto * 2.0**32
    hosts = src.astype(np.int64) << 32 | dst
    order = np.lexsort((flows["StartTime"], ports, hosts))
    flows, hosts, ports = flows.take(order), hosts[order], ports[order]
    begins = (
        (flows.cause == Cause.START) | (np.diff(hosts, prepend=-1) != 0) | (np.diff(ports, prepend=-1) != 0)
    )
    period = (flows["StartTime"] - flows["StartTime"][begins][begins.cumsum() - 1]) // span
    first = np.flatnonzero(begins | (np.diff(period, prepend=0) != 0))
    result = flows.take(first)
    for name in COUNTS:
        result[name][:] = np.add.reduceat(flows[name], first)
    for name in ("sTtl", "dTtl", "SynAck", "AckDat"):
        result[name][:] = np.fmax.reduceat(flows[name], first)
    result["Dur"][:] = np.maximum.reduceat(flows["StartTime"] + flows["Dur"], first) - result["StartTime"]
    result.state[:] = flows.state[np.append(first[1:], len(flows)) - 1]
    result.state[(result.proto == Proto.UDP) & (result["SrcPkts"] * result["DstPkts"] > 0)] = State.CON
    return result.take(np.argsort(result["StartTime"], kind="stable"))


def _choose(cases, otherwise):
    words = pa.array([*(word for _, word in cases), otherwise], pa.string())
    return words.take(np.select([case for case, _ in cases], range(len(cases)), len(cases)))


def _flags(flows):
    """Each side's TCP flags, as far as the state, the handshake's times and the sizes tell."""
    state, first = flows.state, flows.cause == Cause.START
    sent, answered = flows["SrcPkts"] > 0, flows["DstPkts"] > 0
    accepted, complete = first & (flows["SynAck"] > 0), first & (flows["AckDat"] > 0)
    reset, fin = state == State.RST, state == State.FIN
    refused = reset & first & ~accepted & sent & answered & (flows["SrcBytes"] <= 94 * flows["SrcPkts"])
    push = {side: flows[f"{side}Bytes"] > 80 * flows[f"{side}Pkts"] for side in ("Src", "Dst")}
    opening = (state == State.REQ) | (state == State.ACC)
    half_open = accepted & ~complete
    src = {
        "F": fin,
        "S": opening | accepted | refused,
        "R": reset & ~refused,
        "P": push["Src"] & ~opening & ~refused & ~half_open,
        "A": ~(opening | refused | half_open | (reset & ~complete))
        | ((state == State.ACC) & ~answered & ~accepted & first),
    }
    dst = {
        "F": fin,
        "S": accepted | (state == State.ACC),
        "R": refused | (reset & ~sent),
        "P": push["Dst"] & ~opening & ~refused & ~half_open,
        "A": answered,
    }
    words = pa.array(["".join(f for bit, f in enumerate(src) if code >> bit & 1) for code in range(32)])
    sides = [
        words.take(sum(seen * (1 << bit) for bit, seen in enumerate(side.values())) * there)
        for side, there in ((src, sent), (dst, answered))
    ]
    return pc.binary_join_element_wise(*sides, "_")


def _direction(flows):
    sent, answered, tcp = flows["SrcPkts"] > 0, flows["DstPkts"] > 0, flows.proto == Proto.TCP
    opened = (flows["SynAck"] > 0) | np.isin(flows.state, [State.REQ, State.ACC])
    opened |= (flows.state == State.RST) & sent & answered
    both = sent & answered
    cases = [(tcp & opened, "   ->"), (tcp & both, "  <?>"), (tcp & sent, "   ?>"), (tcp, "  <?")]
    return _choose([*cases, (both, "  <->"), (sent, "   ->")], "  <-")


def _dates(seconds, form):
    """In local time, with microseconds."""
    micros = np.rint(seconds * 1e6).astype(np.int64)
    distinct, places = np.unique(micros // 10**6, return_inverse=True)
    clock = pa.array(
        [time.strftime(form, time.localtime(second)) for second in distinct.tolist()], pa.string()
    )
    fraction = pc.ascii_lpad(pa.array(micros % 10**6).cast(pa.string()), 6, "0")
    return pc.binary_join_element_wise(clock.take(places), fraction, ".")


def _fields(flows):
    named = flows.to_arrow()
    return {
        **{name: named[name].cast(pa.string()) for name in ("Proto", "State", "SrcAddr", "DstAddr")},
        **{name: whole(flows[name]) for name in (*COUNTS, "Sport", "Dport")},
        **{f"Tot{unit}": whole(flows[f"Src{unit}"] + flows[f"Dst{unit}"]) for unit in ("Pkts", "Bytes")},
        "Dur": fixed(flows["Dur"]),
        "Dir": _direction(flows),
    }


def _write(path, names, columns, header=True, delimiter=","):
    size = len(next(iter(columns.values())))
    table = pa.table({name: columns.get(name, pa.repeat(0, size)) for name in names.split(",")})
    with pa.OSFile(str(path), "wb") as file:
        if header:
            file.write(names.replace(",", delimiter).encode() + b"\n")
        quoting = "none" if delimiter == "," else "needed"
        csv.write_csv(
            table, file, csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style=quoting)
        )


def _binetflow(flows, path, last):
    flows = merged(flows, 3600)
    columns = _fields(flows)
    columns["State"] = pc.if_else(flows.proto == Proto.TCP, _flags(flows), columns["State"])
    columns["StartTime"] = _dates(np.nan_to_num(flows["StartTime"]), "%Y/%m/%d %H:%M:%S")
    columns["Label"] = pa.repeat("", len(flows))
    names = "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,sTos,dTos,TotPkts,TotBytes,SrcBytes"
    _write(path, f"{names},{last}", columns)


def write_binetflow(flows, path):
    _binetflow(flows, path, "SrcPkts,Label")


def write_ctu13(flows, path):
    _binetflow(flows, path, "Label")


def write_ra_defaults(flows, path):
    columns = _fields(flows) | {"StartTime": _dates(np.nan_to_num(flows["StartTime"]), "%H:%M:%S")}
    columns["Flgs"] = pa.repeat(" e        ", len(flows))
    _write(path, "StartTime,Flgs,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,TotPkts,TotBytes,State", columns)


def write_bot_iot(flows, path):
    flows = merged(flows, np.inf)
    ours = "Proto,SrcAddr,Sport,Dir,DstAddr,Dport,TotPkts,TotBytes,State,SrcPkts,DstPkts,SrcBytes,DstBytes"
    theirs = "proto,saddr,sport,dir,daddr,dport,pkts,bytes,state,spkts,dpkts,sbytes,dbytes"
    fields = _fields(flows)
    columns = {name: fields[our] for name, our in zip(theirs.split(","), ours.split(","), strict=True)}
    columns |= {name: columns[name].cast(pa.string()) for name in ("sport", "dport")}
    times = {"stime": flows["StartTime"], "ltime": flows["StartTime"] + flows["Dur"], "dur": flows["Dur"]}
    columns |= {name: pa.array(values.round(6), from_pandas=True) for name, values in times.items()}
    blank = (
        "flgs",
        "srcid",
        "smac",
        "dmac",
        "soui",
        "doui",
        "sco",
        "dco",
        "record",
        "category",
        "subcategory",
    )
    columns |= dict.fromkeys(blank, pa.repeat("", len(flows)))
    names = (
        "stime,flgs,proto,saddr,sport,dir,daddr,dport,pkts,bytes,state,srcid,ltime,seq,dur,mean,stddev,smac,dmac,"
        "sum,min,max,soui,doui,sco,dco,spkts,dpkts,sbytes,dbytes,rate,srate,drate,record,attack,category,subcategory"
    )
    _write(path, names, columns, delimiter=";")


def write_unsw(flows, path):
    """With a header, which the data set's own files lack, since they hold only IPv4 and present-day times."""
    flows = merged(flows, 60)
    fields = _fields(flows)
    renamed = {"srcip": "SrcAddr", "dstip": "DstAddr", "proto": "Proto", "state": "State", "dur": "Dur"}
    numbers = {"sport": flows["Sport"], "dsport": flows["Dport"], "Stime": np.floor(flows["StartTime"])}
    numbers["Ltime"] = np.floor(flows["StartTime"] + flows["Dur"])
    for side, letter in ("Src", "s"), ("Dst", "d"):
        numbers[f"{letter.upper()}pkts"] = flows[f"{side}Pkts"]
        numbers[f"{letter}bytes"] = np.maximum(flows[f"{side}Bytes"] - 14 * flows[f"{side}Pkts"], 0)
        numbers[f"{letter}ttl"] = flows[f"{letter}Ttl"]
        numbers[f"{letter}win"] = np.minimum(flows[f"{side}Win"], 255)
    columns = {name: fields[our] for name, our in renamed.items()}
    columns |= {name: whole(np.nan_to_num(values)) for name, values in numbers.items()}
    columns |= {name.lower(): fixed(np.nan_to_num(flows[name])) for name in ("SynAck", "AckDat")}
    columns |= {"service": pa.repeat("-", len(flows))} | dict.fromkeys(
        ("attack_cat", "Label"), pa.repeat("", len(flows))
    )
    _write(path, UNSW_NAMES, columns)


WRITERS = {
    "binetflow": write_binetflow,
    "ctu-13": write_ctu13,
    "ra-defaults": write_ra_defaults,
    "bot-iot": write_bot_iot,
    "unsw-nb15": write_unsw,
}
