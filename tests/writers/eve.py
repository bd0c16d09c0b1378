"""Flows as Suricata would have logged the same traffic as `flow` events, with its default timeouts."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl5g_shared.flows.schema import Proto, State
from tests.writers.connections import chosen, connections, joined, text, write_lines


def _time(seconds):
    printed = text(pa.array(np.round(seconds * 1e6).astype(np.int64), pa.timestamp("us")))
    return joined(pc.binary_replace_slice(printed, 10, 11, "T"), "+0000")


def _tcp(sent, returned, state):
    both = sent | returned
    names = "".join(
        f',"{name}":true'
        for name, bit in {"syn": 2, "fin": 1, "rst": 4, "psh": 8, "ack": 16}.items()
        if both & bit
    )
    flags = f'"tcp_flags":"{both:02x}","tcp_flags_ts":"{sent:02x}","tcp_flags_tc":"{returned:02x}"'
    return ',"tcp":{' + flags + names + (f',"state":"{state}"' if state else "") + "}"


def write(flows, path):
    # An ICMP error counts towards the flow that it is about, and has no flow of its own.
    flows = flows.take((flows.state != State.ERROR) & (flows.proto != Proto.OTHER))
    two_way = (flows["DstPkts"] > 0) & (flows.state != State.ACC)
    c = connections(
        flows, np.where(flows.proto == Proto.TCP, np.where(two_way, 600, 60), np.where(two_way, 300, 30))
    )
    tcp, icmp, answered = c.proto == Proto.TCP, np.isin(c.proto, (Proto.ICMP, Proto.ICMP6)), c.packets[1] > 0
    cases = [
        (~tcp, ""),
        (c.established & c.reset, _tcp(0x1E, 0x1A, "closed")),
        (c.established & c.fin, _tcp(0x1B, 0x1B, "closed")),
        (c.established, _tcp(0x1A, 0x1A, "established")),
        (c.accepted & c.reset, _tcp(0x06, 0x12, "closed")),
        (c.accepted, _tcp(0x02, 0x12, "syn_recv")),
        (c.syn & c.reset & answered, _tcp(0x02, 0x14, "closed")),
        (c.syn & c.reset, _tcp(0x06, 0, "closed")),
        (c.syn, _tcp(0x02, 0, "syn_sent")),
    ]
    closed, going = c.syn & (c.reset | c.fin), np.where(tcp, c.established, answered)
    written = c.end + np.where(tcp, np.where(going & ~closed, 600, 60), np.where(going, 300, 30))
    protos = Proto.TCP, Proto.UDP, Proto.ICMP, Proto.ICMP6
    columns = {
        **{"written": written, "id": np.arange(len(tcp)) + 10**15, "start": c.start, "end": c.end},
        **{"src": c.addresses[0], "dst": c.addresses[1], "icmp_type": pa.array(c.icmp_type, mask=~icmp)},
        **{"sport": pa.array(c.ports[0], mask=icmp), "dport": pa.array(c.ports[1], mask=icmp)},
        **{"sent": c.packets[0], "returned": c.packets[1], "out": c.frame_bytes[0], "in": c.frame_bytes[1]},
        "proto": chosen([c.proto == proto for proto in protos], ["TCP", "UDP", "ICMP", "IPv6-ICMP"], "SCTP"),
        "state": chosen([closed, going], ["closed", "established"], "new"),
        "tcp": chosen(*zip(*cases, strict=True), _tcp(0, 0, "")),  # no session without a SYN
    }
    write_lines(path, columns, np.argsort(written, kind="stable"), _line)


def _line(part):
    written, start, end = (part[name].to_numpy() for name in ("written", "start", "end"))
    return joined(
        *(
            '{"timestamp":"',
            _time(written),
            '","flow_id":',
            part["id"],
            ',"in_iface":"eth0","event_type":"flow"',
        ),
        *(',"src_ip":"', part["src"], '"', joined(',"src_port":', part["sport"]).fill_null("")),
        *(',"dest_ip":"', part["dst"], '"', joined(',"dest_port":', part["dport"]).fill_null("")),
        *(
            ',"proto":"',
            part["proto"],
            '"',
            joined(',"icmp_type":', part["icmp_type"], ',"icmp_code":0').fill_null(""),
        ),
        *(',"flow":{"pkts_toserver":', part["sent"], ',"pkts_toclient":', part["returned"]),
        *(',"bytes_toserver":', part["out"], ',"bytes_toclient":', part["in"]),
        *(
            ',"start":"',
            _time(start),
            '","end":"',
            _time(end),
            '","age":',
            end.astype(int) - start.astype(int),
        ),
        *(',"state":"', part["state"], '","reason":"timeout","alerted":false}', part["tcp"], "}"),
    )


WRITERS = {"eve": write}
