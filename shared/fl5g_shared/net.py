"""Ports to listen on."""

import functools
import ipaddress
import socket


def free_port(host: str = "127.0.0.1", wanted: int = 0) -> int:
    """The wanted port, or any if that is 0. Raises OSError if it is taken."""
    with socket.create_server((host, wanted)) as probe:
        return int(probe.getsockname()[1])


def metrics_address(written: str) -> tuple[str, int] | None:
    """The host and port of a `metrics` setting, or None if it is empty."""
    host, _, port = written.rpartition(":")
    if written and not (host and port.isdecimal() and int(port) < 2**16):
        raise ValueError(f"`metrics` must be HOST:PORT or empty, not {written!r}")
    return (host.strip("[]"), int(port)) if written else None


# MERGED fl5g_shared.subnets:
# Addresses and subnets as operators write them.


Subnet = ipaddress.IPv4Network | ipaddress.IPv6Network

_MAPPED_PREFIX = 96


@functools.lru_cache(maxsize=4096)
def parse_subnet(text: str) -> Subnet:
    """An address is a subnet of one. An IPv4-mapped one, such as `::ffff:10.0.0.1`, is its IPv4 form."""
    subnet = ipaddress.ip_network(text)
    if isinstance(subnet, ipaddress.IPv6Network) and (first := subnet[0].ipv4_mapped) is not None:
        return ipaddress.IPv4Network((first, subnet.prefixlen - _MAPPED_PREFIX))
    return subnet
