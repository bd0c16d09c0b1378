import os
import socket
import uuid

import pytest

from fl5g_shared.service.systemd import Notifier


@pytest.fixture
def systemd(monkeypatch):
    name = uuid.uuid4().hex
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0{name}")
        listener.settimeout(5)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
        monkeypatch.setenv("WATCHDOG_USEC", str(3600 * 10**6))
        yield lambda count: [listener.recv(100).split()[0] for _ in range(count)]


def test_states_are_sent_and_the_watchdog_is_fed_sparingly(systemd):
    notifier = Notifier()
    assert not {"NOTIFY_SOCKET", "WATCHDOG_USEC"} & os.environ.keys()
    for tell in (notifier.ready, notifier.watchdog, notifier.watchdog, notifier.reloading, notifier.stopping):
        tell()
    assert systemd(4) == [b"READY=1", b"WATCHDOG=1", b"RELOADING=1", b"STOPPING=1"]


def test_another_process_s_watchdog_is_not_fed(systemd, monkeypatch):
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid() + 1))
    notifier = Notifier()
    notifier.watchdog()
    notifier.ready()
    assert systemd(1) == [b"READY=1"]
