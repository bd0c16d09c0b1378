"""Addresses and subnets as operators write them."""

import functools
import ipaddress

Subnet = ipaddress.IPv4Network | ipaddress.IPv6Network

_MAPPED_PREFIX = 96


@functools.lru_cache(maxsize=4096)
def parse_subnet(text: str) -> Subnet:
    """An address is a subnet of one. An IPv4-mapped one, such as `::ffff:10.0.0.1`, is its IPv4 form."""
    subnet = ipaddress.ip_network(text)
    if isinstance(subnet, ipaddress.IPv6Network) and (first := subnet[0].ipv4_mapped) is not None:
        return ipaddress.IPv4Network((first, subnet.prefixlen - _MAPPED_PREFIX))
    return subnet
