"""Addresses and subnets as operators write them, and small helpers for sockets."""

import fcntl
import functools
import ipaddress
import os
import re
import socket
import termios
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

MAX_SOCKET_PATH = 107

_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+(?:%[\w.-]+)?)\]|([^\W_][\w.-]{0,252})):([0-9]{1,5})")
_BIND_ADDRESS = re.compile(r"(?:\[([^]\s]+)\]|(\*|[\w.-]+(?::\w+)?)):([0-9]{1,5}|\*)")
_MAPPED_PREFIX = 96

Subnet = ipaddress.IPv4Network | ipaddress.IPv6Network


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, written: str, *, bind: bool = False) -> Self:
        """Read HOST:PORT. An address to `bind` may also have port 0 or `*`, and host `*` or `eth0:1`."""
        if match := (_BIND_ADDRESS if bind else _ADDRESS).fullmatch(written):
            port = int(match[3].replace("*", "0"))
            if (bind or port > 0) and port < 2**16:
                with suppress(UnicodeError):  # an empty or overlong label
                    return cls((match[1] or match[2]).encode("idna").decode(), port)
        elif written.count(":") > 2 and "[" not in written:
            raise ValueError(f"{written!r} is not HOST:PORT: IPv6 needs brackets, as in [::1]:8443")
        raise ValueError(f"{written!r} is not HOST:PORT, such as fleet.example.net:8443 or [::1]:8443")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def metrics_address(written: str) -> Address | None:
    """The address in a `metrics` setting, or None if it is empty."""
    try:
        return Address.parse(written, bind=True) if written else None
    except ValueError as error:
        raise ValueError(f"`metrics` must be HOST:PORT or empty: {error}") from None


@functools.lru_cache(maxsize=4096)
def parse_subnet(text: str) -> Subnet:
    """An address is a subnet of one. An IPv4-mapped one, such as `::ffff:10.0.0.1`, is its IPv4 form."""
    subnet = ipaddress.ip_network(text)
    if isinstance(subnet, ipaddress.IPv6Network) and (first := subnet[0].ipv4_mapped) is not None:
        return ipaddress.IPv4Network((first, subnet.prefixlen - _MAPPED_PREFIX))
    return subnet


def free_port(host: str = "127.0.0.1", wanted: int = 0) -> int:
    """The wanted port, or any if that is 0. Raises OSError if it is taken."""
    with socket.create_server((host, wanted)) as listener:
        return int(listener.getsockname()[1])


def queued_bytes(descriptor: int, request: int = termios.FIONREAD) -> int:
    """What waits to be read from a pipe or, with TIOCOUTQ, to be taken by a socket's peer."""
    return memoryview(fcntl.ioctl(descriptor, request, bytes(4))).cast("i")[0]


def socket_path(path: Path) -> str:
    """A name under which this process can bind or reach a Unix socket, however deep its directory is."""
    if len(os.fsencode(path)) <= MAX_SOCKET_PATH:
        return str(path)
    return f"/proc/self/fd/{_descriptor_of(path.parent)}/{path.name}"


@functools.cache
def _descriptor_of(directory: Path) -> int:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.open(directory, os.O_PATH)
