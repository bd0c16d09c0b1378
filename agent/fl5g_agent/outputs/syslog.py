"""Alerts as BSD syslog messages, to the local socket or over UDP or TCP."""

import errno
import socket
import syslog
import time
from urllib.parse import urlsplit

from fl5g_agent.outputs import Output, PermanentError
from fl5g_agent.settings import SyslogSettings

TAG = "fl5g"
PORT = 514
TIMEOUT_SECONDS = 10


class Syslog(Output):
    def __init__(self, settings: SyslogSettings) -> None:
        self._address = settings.address
        self._url = urlsplit(settings.address)
        self._priority = getattr(syslog, f"LOG_{settings.facility.upper()}") | syslog.LOG_WARNING
        self._socket: socket.socket | None = None

    def deliver(self, line: bytes) -> None:
        if self._socket and self._url.scheme == "tcp" and _hung_up(self._socket):
            self.close()
        self._socket = self._socket or self._connect()
        host = f"{socket.gethostname()} " if self._url.scheme else ""  # the local daemon adds it
        header = f"<{self._priority}>{time.strftime('%b %e %H:%M:%S')} {host}{TAG}: "
        try:
            self._socket.sendall(header.encode() + line + b"\n" * (self._url.scheme == "tcp"))
        except OSError as error:
            if error.errno == errno.EMSGSIZE:
                raise PermanentError("the alert is too long for a datagram") from error
            raise
        # Where ICMP has already said that nothing listens, the alert is known to be lost.
        if code := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, errno.errorcode[code])

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def _connect(self) -> socket.socket:
        peer = (self._url.hostname, self._url.port or PORT)
        if self._url.scheme == "tcp":
            return socket.create_connection(peer, TIMEOUT_SECONDS)
        if self._url.scheme == "udp":
            family, *_, address = socket.getaddrinfo(*peer, type=socket.SOCK_DGRAM)[0]
            self._socket = socket.socket(family, socket.SOCK_DGRAM)
            self._socket.connect(address)
        else:
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self._socket.connect(self._address)
        self._socket.settimeout(TIMEOUT_SECONDS)
        return self._socket


def _hung_up(connection: socket.socket) -> bool:
    """The first write after a collector has closed its end would succeed, and be lost."""
    connection.setblocking(False)
    try:
        return not connection.recv(4096)
    except BlockingIOError:
        return False
    finally:
        connection.settimeout(TIMEOUT_SECONDS)
