"""Flows as Zeek would have logged the same traffic in conn.log, with its default timeouts."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl5g_shared.flows.schema import Proto, State
from tests.writers.connections import chosen, connections, decimals, joined, text, write_lines

# Some of Zeek's likely_server_ports.
TCP_SERVERS = (
    21,
    22,
    25,
    53,
    80,
    81,
    88,
    139,
    143,
    443,
    445,
    587,
    631,
    993,
    995,
    1080,
    3128,
    3306,
    3389,
    8000,
    8080,
)
UDP_SERVERS = (53, 67, 88, 123, 137, 161, 162, 389, 443, 514, 1812, 2123, 2152, 3389, 4789, 5060, 5353, 5355)
FIELDS = {
    **{"ts": "time", "uid": "string", "id.orig_h": "addr", "id.orig_p": "port", "id.resp_h": "addr"},
    **{"id.resp_p": "port", "proto": "enum", "service": "string", "duration": "interval"},
    **{"orig_bytes": "count", "resp_bytes": "count", "conn_state": "string", "local_orig": "bool"},
    **{"local_resp": "bool", "missed_bytes": "count", "history": "string", "orig_pkts": "count"},
    **{
        "orig_ip_bytes": "count",
        "resp_pkts": "count",
        "resp_ip_bytes": "count",
        "tunnel_parents": "set[string]",
    },
}
HEAD = (
    "#separator \\x09\n#set_separator\t,\n#empty_field\t(empty)\n#unset_field\t-\n#path\tconn\n"
    "#open\t2024-01-01-00-00-00\n"
    + "\t".join(["#fields", *FIELDS])
    + "\n"
    + "\t".join(["#types", *FIELDS.values()])
    + "\n"
)
TAIL = "#close\t2024-01-01-01-00-00\n"


def _log(flows):
    """The columns, and the order in which the connections expire."""
    idle = np.where(flows.proto != Proto.TCP, 60, np.where(flows.state == State.REQ, 5, 300))
    c = connections(flows, idle)
    tcp, udp, icmp = c.proto == Proto.TCP, c.proto == Proto.UDP, np.isin(c.proto, (Proto.ICMP, Proto.ICMP6))
    answered = c.packets[1] > 0
    server = np.where(tcp, np.isin(c.ports, TCP_SERVERS), np.isin(c.ports, UDP_SERVERS))
    flipped = ((udp | (tcp & ~c.syn)) & server[0] & ~server[1]) | c.lone_syn_ack
    cases = [  # in order: a condition, conn_state, history
        (udp & flipped & answered, "SF", "^dD"),
        (udp & flipped, "SHR", "^d"),
        (udp & answered, "SF", "Dd"),
        (udp, "S0", "D"),
        (~tcp, "OTH", None),
        (c.established & c.reset, "RSTO", "ShADadR"),
        (c.established & c.fin, "SF", "ShADadFf"),
        (c.established, "S1", "ShADad"),
        (c.accepted & c.reset, "RSTO", "ShR"),
        (c.accepted, "S1", "Sh"),
        (c.syn & c.reset & answered, "REJ", "Sr"),
        (c.syn & c.reset, "RSTOS0", "SR"),
        (c.syn, "S0", "S"),
        (c.lone_syn_ack & c.reset, "RSTO", "^hR"),
        (c.lone_syn_ack, "OTH", "^h"),
        (flipped & c.reset, "RSTRH", "^r"),
        (flipped & c.fin & answered, "SF", "^dADfF"),
        (flipped & c.fin, "SHR", "^f"),
        (flipped & answered, "OTH", "^dADa"),
        (flipped, "OTH", "^a"),
        (c.reset & answered, "RSTR", "DAr"),
        (c.reset, "RSTOS0", "R"),
        (c.fin & answered, "SF", "DadAFf"),
        (c.fin, "SH", "F"),
        (answered, "OTH", "DadA"),
    ]
    conditions, states, histories = zip(*cases, strict=True)
    counterpart = np.select([c.icmp_type == kind for kind in (0, 128, 129)], [8, 129, 128], 0)
    ports = np.where(icmp, [c.icmp_type, counterpart], c.ports * (tcp | udp))
    ip_bytes = np.maximum(c.frame_bytes - 14 * c.packets, 0)
    ports, packets, ip_bytes = (np.where(flipped, pair[::-1], pair) for pair in (ports, c.packets, ip_bytes))
    payload, instant = np.maximum(ip_bytes - np.where(tcp, 52, 28) * packets, 0), c.end == c.start
    nothing = pa.nulls(len(tcp), pa.string())
    columns = dict.fromkeys(FIELDS, nothing) | {
        "ts": decimals(c.start),
        "uid": joined("C", np.arange(len(tcp)) + 10**16),
        "id.orig_h": pc.if_else(flipped, *c.addresses[::-1]),
        "id.orig_p": ports[0],
        "id.resp_h": pc.if_else(flipped, *c.addresses),
        "id.resp_p": ports[1],
        "proto": chosen([tcp, udp, icmp], ["tcp", "udp", "icmp"], "unknown_transport"),
        "duration": pc.if_else(instant, nothing, decimals(c.end - c.start)),
        "orig_bytes": pa.array(payload[0], mask=instant),
        "resp_bytes": pa.array(payload[1], mask=instant),
        "conn_state": chosen(conditions, states, "OTH"),
        "missed_bytes": np.zeros(len(tcp), int),
        "history": chosen(conditions, histories, "A"),
        "orig_pkts": packets[0],
        "orig_ip_bytes": ip_bytes[0],
        "resp_pkts": packets[1],
        "resp_ip_bytes": ip_bytes[1],
    }
    over = c.reset | c.fin | (c.syn & ~c.accepted)
    wait = np.where(tcp, np.where(over, 5, 300), np.where(udp & (ports[1] == 53), 10, 60))
    return columns, np.argsort(c.end + wait, kind="stable")


def _tsv_line(part):
    return joined(*(text(column).fill_null("-") for column in part.columns), between="\t")


def _json_line(part):
    pairs = []
    for name, kind in FIELDS.items():
        quote = '"' * (kind in ("string", "addr", "enum"))
        pairs.append(joined(f'{"," if pairs else "{"}"{name}":{quote}', part[name], quote).fill_null(""))
    return joined(*pairs, "}")


def write_tsv(flows, path):
    write_lines(path, *_log(flows), _tsv_line, HEAD, TAIL)


def write_json(flows, path):
    write_lines(path, *_log(flows), _json_line)


WRITERS = {"zeek-tsv": write_tsv, "zeek-json": write_json}
