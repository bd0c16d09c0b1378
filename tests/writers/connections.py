"""Argus's records joined into one for each connection, as a tool that logs whole connections holds them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl5g_shared.flows.schema import Cause, Proto, State

UNDATED_START = 1_700_000_000  # for flows whose times have no date


@dataclass
class Connections:
    """Pairs are the source's and the destination's. The source is whoever sent first."""

    proto: np.ndarray
    addresses: tuple[pa.Array, pa.Array]
    ports: np.ndarray
    packets: np.ndarray
    frame_bytes: np.ndarray
    start: np.ndarray
    end: np.ndarray
    first_state: np.ndarray
    syn: np.ndarray  # from the source
    accepted: np.ndarray  # a SYN-ACK from the destination
    lone_syn_ack: np.ndarray  # the source began with one
    established: np.ndarray
    fin: np.ndarray
    reset: np.ndarray
    icmp_type: np.ndarray


def connections(flows, idle_seconds):
    """`idle_seconds` gives, for each record, the silence after which the tool has forgotten its flow."""
    has_ports = np.isin(flows.proto, (Proto.TCP, Proto.UDP, Proto.SCTP))
    is_ip = pc.or_(pc.match_substring(flows.src, "."), pc.not_equal(pc.count_substring(flows.src, ":"), 5))
    arp = (flows.proto == Proto.OTHER) & np.isnan(flows["sTtl"])
    kept = is_ip.to_numpy(False) & ~arp & (flows["SrcPkts"] + flows["DstPkts"] > 0)
    flows, has_ports, idle_seconds = flows.take(kept), has_ports[kept], idle_seconds[kept]
    hosts = pa.concat_arrays([flows.src, flows.dst]).dictionary_encode().indices.to_numpy().astype(np.int64)
    src, dst = hosts.reshape(2, -1)
    sport, dport = (np.nan_to_num(flows[name]).astype(np.int64) for name in ("Sport", "Dport"))
    one, other = src << 16 | sport * has_ports, dst << 16 | dport * has_ports
    kind = np.where(has_ports, 0, np.where(flows.state == State.ECR, State.ECO, flows.state))
    low, high = np.minimum(one, other) << 8 | flows.proto << 4 | kind, np.maximum(one, other)
    start = np.nan_to_num(flows["StartTime"])
    start = start + UNDATED_START * (start.max(initial=0) < 86_400 * 2)
    order = np.lexsort((start, high, low))
    flows, one, low, high, start = flows.take(order), one[order], low[order], high[order], start[order]
    end, state, tcp = start + flows["Dur"], flows.state, flows.proto == Proto.TCP

    fresh = np.ones(len(flows), bool)
    reopened = (tcp & (flows.cause == Cause.START))[1:] & np.isin(state[:-1], (State.RST, State.FIN))
    reopened &= (flows["SynAck"][1:] > 0) | (start[1:] - end[:-1] > 5)
    forgotten = start[1:] - end[:-1] > idle_seconds[order][:-1]
    fresh[1:] = (low[1:] != low[:-1]) | (high[1:] != high[:-1]) | forgotten | reopened
    fresh |= pc.equal(flows.src, "").to_numpy(False)  # nothing says which of these belong together
    firsts, group = np.flatnonzero(fresh), np.cumsum(fresh) - 1
    unasked = flows["SrcPkts"][firsts] == 0  # Argus gives an echo reply the direction of its request
    against = (one != one[firsts][group]) ^ unasked[group]

    def sums(*names):
        pair = np.array([flows[name] for name in names], np.int64)
        return np.add.reduceat(np.where(against, pair[::-1], pair), firsts, axis=1)

    def ever(marks):
        return np.logical_or.reduceat(marks & tcp, firsts)

    first, packets = flows.take(firsts), sums("SrcPkts", "DstPkts")
    bare_answer = (flows["DstPkts"] > 0) & (flows["DstBytes"] <= 80 * flows["DstPkts"])
    bare_request = flows["SrcBytes"] <= 100 * flows["SrcPkts"]
    established = ever(flows["AckDat"] > 0)
    accepted = established | ever((flows["SynAck"] > 0) | ((state == State.ACC) & (flows["DstPkts"] > 0)))
    refused = (state == State.RST) & bare_answer & bare_request & (flows.cause == Cause.START)
    ports = np.array([sport[order][firsts], dport[order][firsts]])
    usual_type = np.where(first.proto == Proto.ICMP6, 143, 9)
    types = [
        np.where(first.proto == Proto.ICMP6, of_six, of_four)
        for of_four, of_six in ((8, 128), (0, 129), (3, 1))
    ]
    icmp_type = np.select(
        [first.state == word for word in (State.ECO, State.ECR, State.ERROR)], types, usual_type
    )
    return Connections(
        proto=first.proto,
        addresses=(pc.if_else(unasked, first.dst, first.src), pc.if_else(unasked, first.src, first.dst)),
        ports=np.where(unasked, ports[::-1], ports),
        packets=packets,
        frame_bytes=sums("SrcBytes", "DstBytes"),
        start=start[firsts],
        end=np.maximum.reduceat(end, firsts),
        first_state=first.state,
        syn=accepted | ever((state == State.REQ) | refused),
        accepted=accepted,
        lone_syn_ack=ever(state == State.ACC) & ~accepted,
        established=established,
        fin=ever(state == State.FIN),
        reset=ever(state == State.RST),
        icmp_type=icmp_type,
    )


def text(values):
    return (pa.array(values) if isinstance(values, np.ndarray) else values).cast(pa.string())


def joined(*parts, between=""):
    """Row by row. A row with a null in it is null."""
    return pc.binary_join_element_wise(
        *(one if isinstance(one, str) else text(one) for one in parts), between
    )


def chosen(conditions, words, default):
    return pa.array([*words, default], pa.string()).take(np.select(conditions, range(len(words)), len(words)))


def decimals(seconds):
    whole, micro = np.divmod(np.round(seconds * 1e6).astype(np.int64), 1_000_000)
    return joined(whole, ".", pc.ascii_lpad(text(micro), 6, "0"))


def write_lines(path, columns, order, line, head="", tail=""):
    """`line` makes the text of some rows from their columns."""
    table = pa.table(columns)
    with Path(path).open("wb") as file:
        file.write(head.encode())
        for start in range(0, len(order), 100_000):
            (part,) = table.take(order[start : start + 100_000]).combine_chunks().to_batches()
            lines = joined(line(part), "\n")
            file.write(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()])
        file.write(tail.encode())
