"""How a service is started, reloaded and stopped: signals, and systemd's notify protocol."""

import logging
import math
import os
import signal
import socket
import time
from collections.abc import Callable

PINGS_PER_PERIOD = 4

log = logging.getLogger(__name__)


class Signals:
    """SIGTERM and SIGINT stop a main loop. SIGHUP calls `reload` from within it, if there is one."""

    def __init__(self, reload: Callable[[], None] | None = None) -> None:
        self.notifier = Notifier()
        self._reload = reload
        self._received: set[int] = set()
        for number in signal.SIGTERM, signal.SIGINT, *([signal.SIGHUP] if reload else []):
            signal.signal(number, lambda received, _: self._received.add(received))

    def keep_running(self) -> bool:
        """Call it on every turn of the loop."""
        if self._received - {signal.SIGHUP}:
            self.notifier.stopping()
            return False
        if self._reload and signal.SIGHUP in self._received:
            self._received.discard(signal.SIGHUP)
            self.notifier.reloading()
            self._reload()
            self.notifier.ready()
        self.notifier.watchdog()
        return True


class Notifier:
    """Does nothing without systemd. Make it before any child: it takes its variables from the environment."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        period = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6
        watched = int(os.environ.pop("WATCHDOG_PID", os.getpid())) == os.getpid()
        self._ping_every = period / PINGS_PER_PERIOD
        self._next_ping = 0.0 if period and watched else math.inf

    def ready(self) -> None:
        self._send("READY=1")

    def reloading(self) -> None:
        """Follow it with `ready`, whether or not the reload succeeds."""
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def watchdog(self) -> None:
        """Call it on every turn of the main loop: it sends only as often as is needed."""
        if (now := time.monotonic()) >= self._next_ping:
            self._next_ping = now + self._ping_every
            self._send("WATCHDOG=1")

    def _send(self, state: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            log.warning("cannot notify systemd: %s", error)
