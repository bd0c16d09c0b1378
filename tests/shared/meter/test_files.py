import io
import os
import random
import struct

import pytest

from fl5g_shared.errors import InputError
from fl5g_shared.meter import files
from fl5g_shared.meter.files import read_frames
from tests import packets as p

FRAMES = [p.framed(packet) for packet in p.scan(20)]
START = p.EPOCH * 10**6


def block(order, kind, body):
    body += bytes(-len(body) % 4)
    size = struct.pack(f"{order}I", len(body) + 12)
    return struct.pack(f"{order}I", kind) + size + body + size


def section(order="<"):
    return block(order, 0x0A0D0D0A, struct.pack(f"{order}IHHq", 0x1A2B3C4D, 1, 0, -1))


def interface(order="<", link=1, snap=0, resolution=6, offset=0):
    options = struct.pack(f"{order}HH5s3xHHB3xHHq4x", 2, 5, b"eth10", 9, 1, resolution, 14, 8, offset)
    return block(order, 1, struct.pack(f"{order}HHI", link, 0, snap) + options)


def packet(order, number, ticks, frame, length):
    return block(
        order, 6, struct.pack(f"{order}5I", number, *divmod(ticks, 2**32), len(frame), length) + frame
    )


def listed(batch):
    return [
        (time, link, length, batch.data[start : start + captured].tobytes())
        for time, start, captured, length, link in batch.frames.tolist()
    ]


def read(content):
    """The frames, and any error that followed them."""
    found = []
    try:
        for batch in read_frames(io.BytesIO(content)):
            found += listed(batch)
    except InputError as error:
        return found, str(error)
    return found, None


def random_pcapng(rng):
    content, expected = b"", []
    for _ in range(rng.randint(1, 3)):
        order, interfaces = rng.choice("<>"), []
        content += section(order)
        for _ in range(rng.randint(1, 30)):
            if not interfaces or rng.random() < 0.15:
                resolution, per_second = rng.choice([(3, 10**3), (6, 10**6), (9, 10**9), (0x8A, 1024)])
                link, snap, offset = rng.choice([1, 101, 113]), rng.choice([68, 9000]), rng.choice([0, -3600])
                interfaces.append((link, snap, per_second, offset))
                content += interface(order, link, snap, resolution, offset)
            if rng.random() < 0.15:
                content += block(order, rng.choice([4, 5, 10, 0xBAD]), rng.randbytes(rng.randrange(700)))
            number = rng.randrange(len(interfaces))
            link, snap, per_second, offset = interfaces[number]
            frame, ticks = rng.randbytes(rng.randrange(300)), p.EPOCH * per_second + rng.randrange(10**6)
            content += packet(order, number, ticks, frame[:snap], len(frame))
            expected.append((ticks * 10**6 // per_second + offset * 10**6, link, len(frame), frame[:snap]))
    return content, expected


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(files, "READ_BYTES", 257)
    monkeypatch.setattr(files, "BATCH_FRAMES", 2)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("per_second", [10**6, 10**9])
def test_pcap_in_each_byte_order_and_resolution(small_buffers, order, per_second):
    expected = [(START + 1000 * number, p.COOKED, 54, frame) for number, frame in enumerate(FRAMES)]
    assert read(p.pcap(FRAMES, p.COOKED, order=order, per_second=per_second)) == (expected, None)


def test_pcapng_with_any_sections_and_interfaces(small_buffers):
    for seed in range(100):
        content, expected = random_pcapng(random.Random(seed))
        assert read(content) == (expected, None), seed


@pytest.mark.parametrize("order", "<>")
def test_the_older_packet_blocks(order):
    old = block(order, 2, struct.pack(f"{order}HH4I", 1, 7, 0, 5, 3, 60) + b"old")
    simple = block(order, 3, struct.pack(f"{order}I", 60) + b"simple")
    content = section(order) + interface(order, snap=6) + interface(order, link=101) + old + simple
    assert read(content) == ([(5, 101, 60, b"old"), (5, 1, 60, b"simple")], None)


@pytest.mark.parametrize("write", [p.pcap, p.pcapng])
def test_a_cut_anywhere_gives_the_packets_before_it(write):
    content, ends = write(FRAMES[:3]), [len(write(FRAMES[:count])) for count in range(4)]
    for size in range(ends[0], len(content)):
        found, error = read(content[:size])
        assert len(found) == sum(end <= size for end in ends[1:])
        cut = f"the capture cannot be read past packet {len(found)}: it is cut short"
        assert error == (None if size in ends else cut)


@pytest.mark.parametrize(
    ("write", "tail", "cause"),
    [
        (p.pcap, struct.pack("<4I", 1, 0, 2**32 - 1, 60), "impossible length"),
        (p.pcap, bytes(4096), "impossible length"),
        (p.pcapng, bytes(4096), "impossible length"),
        (p.pcapng, struct.pack("<3I", 6, 2**32 - 4, 0), "impossible length"),
        (p.pcapng, block("<", 6, struct.pack("<5I", 0, 0, 0, 99, 99)), "impossible length"),
        (p.pcapng, section() + packet("<", 0, 0, b"", 0), "does not describe"),
        (p.pcapng, interface(resolution=127), "time resolution"),
        (p.pcapng, section() * files.MAX_DESCRIPTIONS, "sections and interfaces"),
    ],
    ids=range(8),
)
def test_damage_is_named_after_the_packets_before_it(write, tail, cause):
    found, error = read(write(FRAMES) + tail)
    assert len(found) == len(FRAMES)
    assert cause in error


def test_endless_blocks_without_a_packet_are_refused(monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES_WITHOUT_PACKET", 1 << 20)
    assert "hold no packet" in read(section() + block("<", 4, bytes(1 << 20)) * 3)[1]


def test_changed_bytes_give_whole_frames_or_a_plain_error(small_buffers):
    rng, errors = random.Random(0), 0
    for _ in range(600):
        content = bytearray(rng.choice([p.pcap(FRAMES), random_pcapng(rng)[0]]))
        for _ in range(rng.randint(1, 8)):
            content[rng.randrange(len(content))] = rng.choice([0, 255, rng.randrange(256)])
        try:
            for data, frames in read_frames(io.BytesIO(content)):
                assert (frames["start"] + frames["captured"] <= len(data)).all()
                assert (frames["captured"] >= 0).all() and (frames["captured"] <= frames["length"]).all()
                assert (frames["time"] >= 0).all()
        except InputError:
            errors += 1
    assert 100 < errors < 600


def test_a_pipe_gives_what_has_arrived_and_says_when_it_is_quiet():
    reading, writing = os.pipe()
    content = p.pcap(FRAMES[:3])
    with os.fdopen(reading, "rb") as stream, os.fdopen(writing, "wb", buffering=0) as pipe:
        pipe.write(content[:-10])
        stream.peek(4)
        batches = read_frames(stream, live=True)
        assert [len(next(batches).frames) for _ in range(2)] == [2, 0]
        pipe.write(content[-10:])
        assert listed(next(batches)) == [(START + 2000, 1, 54, FRAMES[2])]
