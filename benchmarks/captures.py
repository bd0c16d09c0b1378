"""Large generated captures, written a few seconds at a time: bare, or the same packets inside GTP-U."""

import numpy as np

from tests import packets as p

RATE = 100_000  # packets a second
BLOCK = 500_000
SUBSCRIBERS, SERVERS = 20_000, 2_000
FIN, SYN, PUSH, ACK = 0x01, 0x02, 0x08, 0x10
FIELDS = ("time", "src", "dst", "sport", "dport", "proto", "flags", "seq", "ack", "payload", "uplink")
RECORD_HEADER = 16


def ordinary(rng):
    """Subscribers' DNS, QUIC and complete TCP connections. Most are short, and a few are long downloads."""
    count = BLOCK // 10
    kind = rng.choice(3, count, p=[0.55, 0.15, 0.3])  # TCP, QUIC, DNS
    sizes = np.where(kind == 2, 2, 9 + np.minimum(rng.lognormal(2.8, 1.4, count), 5000).astype(int))
    connection = np.repeat(np.arange(count), sizes)[:BLOCK]
    first = (sizes.cumsum() - sizes)[connection]
    step, last, kind = np.arange(BLOCK) - first, sizes[connection] - 1, kind[connection]
    tcp, dns = kind == 0, kind == 2

    uplink = np.where(step < 4, step != 1, step % 3 == 0)
    uplink = np.where(step >= last - 2, step != last - 1, uplink)
    uplink[dns] = step[dns] == 0
    closing = (step == last - 2) | (step == last - 1)
    flags = np.select(
        [step == 0, step == 1, step == 3, closing], [SYN, SYN | ACK, PUSH | ACK, FIN | ACK], ACK
    )
    payload = np.select(
        [dns, tcp & ((step < 3) | (step >= last - 2)), step == 3, uplink],
        [np.where(uplink, 35, 120), 0, 517, np.where(tcp, 0, 40)],
        1300,
    )
    advance, sent = payload + (flags & (SYN | FIN) > 0), []
    for side in uplink, ~uplink:
        before = (advance * side).cumsum() - advance * side
        sent.append(before - before[first] + rng.integers(2**31, size=count)[connection])

    def each(values):
        return values[connection]

    window = BLOCK / RATE
    lasts = np.minimum(sizes * rng.uniform(0.005, 0.03, count), 0.9 * window)
    client = each(0x0A2D0001 + rng.integers(SUBSCRIBERS, size=count))
    server = np.where(dns, 0xC0000235, each(0xC6120001 + rng.integers(SERVERS, size=count)))
    port, service = each(rng.integers(32768, 61000, count)), np.where(dns, 53, 443)
    return {
        "time": each(rng.random(count) * (window - lasts)) + step * each(lasts / sizes),
        "src": np.where(uplink, client, server),
        "dst": np.where(uplink, server, client),
        "sport": np.where(uplink, port, service),
        "dport": np.where(uplink, service, port),
        "proto": np.where(tcp, p.TCP, p.UDP),
        "flags": flags,
        "seq": np.where(uplink, *sent),
        "ack": np.where(uplink, *sent[::-1]) * (step > 0),
        "payload": payload,
        "uplink": uplink,
    }


def flood(rng):
    """SYNs to one server, each from a random address."""
    same = {"dst": 0xC6336409, "dport": 80, "proto": p.TCP, "flags": SYN, "ack": 0, "payload": 0, "uplink": 1}
    return {
        "time": np.arange(BLOCK) / RATE,
        "src": rng.integers(1 << 24, 224 << 24, BLOCK),
        "sport": rng.integers(1024, 65536, BLOCK),
        "seq": rng.integers(2**32, size=BLOCK),
        **{name: np.full(BLOCK, value) for name, value in same.items()},
    }


def write(file, traffic, count, tunnelled, snap):
    """`snap` bytes are kept of each bare frame, and as much of the same packet in its tunnel."""
    rng = np.random.default_rng(0)
    file.write(p.pcap([]))
    for start in range(0, count, BLOCK):
        packets = traffic(rng)
        packets["time"] += start / RATE
        for rows in np.array_split(packets["time"].argsort(kind="stable")[: count - start], 10):
            file.write(_records({name: packets[name][rows] for name in FIELDS}, tunnelled, snap))


def _records(packets, tunnelled, snap):
    inner = p.ip(p.SUBSCRIBER, p.SERVER, p.TCP, p.tcp(0, 0, 0))
    template = bytes(RECORD_HEADER) + (p.tunnelled(inner) if tunnelled else p.framed(inner))
    heads = np.tile(np.frombuffer(template, np.uint8), (len(packets["time"]), 1))

    def put(at, form, values):
        column = values.astype(form)[:, None].view(np.uint8)
        heads[:, at : at + column.shape[1]] = column

    tcp, uplink, ip = packets["proto"] == p.TCP, packets["uplink"] > 0, len(template) - len(inner)
    size = np.where(tcp, 40, 28) + packets["payload"]
    length = ip - RECORD_HEADER + size
    captured = length - np.maximum(14 + size - snap, 0)
    seconds, fraction = np.divmod(np.rint(packets["time"] * 1e6).astype(int), 10**6)
    for place, values in enumerate([p.EPOCH + seconds, fraction, captured, length]):
        put(4 * place, "<u4", values)
    put(ip + 2, ">u2", size)
    put(ip + 4, ">u2", fraction)
    for at, form, name in [
        *[(9, "u1", "proto"), (12, ">u4", "src"), (16, ">u4", "dst"), (20, ">u2", "sport")],
        *[(22, ">u2", "dport"), (28, ">u4", "ack"), (33, "u1", "flags")],
    ]:
        put(ip + at, form, packets[name])
    put(ip + 24, ">u4", np.where(tcp, packets["seq"], (size - 20) << 16))
    if tunnelled:
        outer = RECORD_HEADER + 14
        put(outer + 2, ">u2", size + 44)
        put(outer + 15, "u1", np.where(uplink, 1, 2))
        put(outer + 19, "u1", np.where(uplink, 2, 1))
        put(outer + 24, ">u2", size + 24)
        put(outer + 30, ">u2", size + 8)
        put(outer + 32, ">u4", np.where(uplink, packets["src"], packets["dst"]) & 0xFFFF)
        put(outer + 41, "u1", uplink * 0x10)

    ends = (RECORD_HEADER + captured).cumsum()
    records = np.zeros(ends[-1], np.uint8)
    records[(ends - RECORD_HEADER - captured)[:, None] + np.arange(len(template))] = heads
    return records.data
