"""systemd's notify protocol, for a service of Type=notify. Without systemd, every call does nothing."""

import logging
import math
import os
import socket
import time

FEEDS_PER_PERIOD = 4

log = logging.getLogger(__name__)


class Notifier:
    """Make one before starting any child: it takes its variables out of the environment."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        period = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6
        watched = int(os.environ.pop("WATCHDOG_PID", os.getpid())) == os.getpid()
        self._feed_every = period / FEEDS_PER_PERIOD
        self._next_feed = 0.0 if period and watched else math.inf

    def ready(self) -> None:
        self._send("READY=1")

    def reloading(self) -> None:
        """Follow it with `ready`, whether or not the reload succeeds."""
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def feed(self) -> None:
        """Feed the watchdog. Call it on every turn of the main loop: it sends only as often as is needed."""
        if (now := time.monotonic()) >= self._next_feed:
            self._next_feed = now + self._feed_every
            self._send("WATCHDOG=1")

    def _send(self, state: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            log.warning("cannot notify systemd: %s", error)
