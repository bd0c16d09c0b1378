import errno
import socket
import time
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl5g_agent.transport import listener, origins, sockets, zmtp
from fl5g_shared import wire

HANDSHAKE = zmtp.greeting(b"NULL") + zmtp.command(b"READY", zmtp.socket_type(b"PUSH"))


class Bench:
    """An inlet, and senders that write whatever bytes they are given."""

    def __init__(self, state_dir, stack):
        self.inlet = sockets.FlowListener(wire.flows_endpoint(state_dir), state_dir)
        stack.callback(self.inlet.listener.close)
        self._path, self._stack, self.bodies = str(state_dir / "flows.sock"), stack, []

    def connect(self, data=b""):
        sender = self._stack.enter_context(socket.socket(socket.AF_UNIX))
        sender.connect(self._path)
        sender.setblocking(False)
        self.write(sender, data)
        return sender

    def write(self, sender, data):
        """Returns what the inlet would not take."""
        while True:
            while self.inlet.listener.wait(0):
                self.bodies += [one.body and bytes(one.body) for one in self.inlet.receive()]
            if not data:
                return data
            try:
                data = data[sender.send(data) :]
            except BlockingIOError:
                return data

    def open_after(self, seconds):
        self.inlet.check(time.monotonic() + seconds)
        return len(self.inlet.listener.connections)


@pytest.fixture
def bench(tmp_path):
    with ExitStack() as stack:
        yield Bench(tmp_path, stack)


@given(st.lists(st.tuples(st.sampled_from([0, 1, 4]), st.integers(0, 600))), st.integers(1, 700))
def test_frames_are_read_however_the_bytes_are_cut(frames, cut):
    data, reader = b"".join(zmtp.frame(b"x" * size, flags) for flags, size in frames), zmtp.FrameReader()
    reader.limit = 500
    read = [one for at in range(0, len(data), cut) for one in reader.feed(data[at : at + cut])]
    assert [(flags & ~zmtp.LONG, body) for flags, body in read] == [
        (flags, b"x" * size if size <= 500 else None) for flags, size in frames
    ]
    assert not reader.midway


def test_unfinished_handshakes_and_messages_time_out_and_a_quiet_sender_stays(bench):
    for data in (
        b"",
        HANDSHAKE[:70],
        HANDSHAKE + zmtp.frame(b"a")[:-1],
        HANDSHAKE + zmtp.frame(b"a", zmtp.MORE),
    ):
        bench.connect(data)
    quiet = bench.connect(HANDSHAKE)
    waits = 0, listener.HANDSHAKE_SECONDS + 1, listener.STALL_SECONDS + 1, 86400
    assert [bench.open_after(seconds) for seconds in waits] == [5, 3, 1, 1]
    bench.write(quiet, zmtp.frame(b"late"))
    assert bench.bodies == [b"late"]


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n" * 8,
        zmtp.greeting(b"CURVE"),
        HANDSHAKE.replace(b"PUSH", b"PULL"),
        HANDSHAKE + b"\x02" + b"\xff" * 8,
    ],
)
def test_another_protocol_ends_only_its_own_connection(bench, data):
    bench.connect(data)
    bench.connect(HANDSHAKE + zmtp.frame(b"good"))
    assert bench.open_after(0) == 1 and bench.bodies[-1] == b"good"


def test_a_full_listener_gives_an_idle_senders_place_away_and_no_busy_ones(bench, monkeypatch):
    for _ in range(sockets.SENDERS.connections):
        bench.connect(HANDSHAKE)
    assert bench.connect().recv(1) == b""
    monkeypatch.setattr(listener, "IDLE_SECONDS", 0)
    bench.connect(HANDSHAKE + zmtp.frame(b"new"))
    assert bench.bodies == [b"new"] and bench.open_after(0) == sockets.SENDERS.connections


def test_stalled_large_messages_hold_up_no_small_one_and_lose_their_credit(bench):
    large = zmtp.frame(bytes(3 << 20))
    for _ in range(sockets.CREDITS):
        bench.connect(HANDSHAKE + large[:-1])
    waiting = bench.connect(HANDSHAKE)
    rest = bench.write(waiting, large)
    bench.connect(HANDSHAKE + zmtp.frame(b"small"))
    assert rest and bench.bodies == [b"small"]
    bench.open_after(sockets.CREDIT_SECONDS + 1)
    assert not bench.write(waiting, rest) and len(bench.bodies[-1]) == 3 << 20


def test_a_failed_accept_is_tried_again(bench, monkeypatch):
    def fail(_):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "accept", fail)
        sender = bench.connect(HANDSHAKE)
    assert bench.open_after(0) == 0
    bench.write(sender, zmtp.frame(b"good"))
    assert bench.bodies == [b"good"]


def test_the_list_of_sensors_is_bounded_and_says_so(tmp_path):
    known = origins.Origins(tmp_path)
    for number in range(1000):
        known.heard(f"sensor:{number}", 1, {})
    known.sync(0)
    assert list(origins.known_sensors(tmp_path)) == [f"sensor:{n}" for n in range(origins.MAX_SENSORS)]
    assert len(known.status()) == origins.MAX_SENSORS + origins.MAX_OTHERS and "no further" in known.error


@pytest.mark.parametrize("stored", ['{"format": 1, "last', '{"format": 2, "last_heard": {}}'])
def test_an_unreadable_list_of_sensors_is_reported_and_left_alone(tmp_path, stored):
    (path := tmp_path / origins.FILE_NAME).write_text(stored)
    known = origins.Origins(tmp_path)
    known.heard("sensor:m7", 1, {})
    known.sync(0)
    assert path.name in known.error and path.read_text() == stored
    path.unlink()
    known.sync(0)
    assert known.error is None and origins.known_sensors(tmp_path) == {"sensor:m7": 1}
