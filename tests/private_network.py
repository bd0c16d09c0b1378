"""A network namespace for this thread and the programs that it starts."""

import ctypes
import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

CLONE_NEWNET = 0x40000000


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@contextmanager
def private_network():
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as outside:
        if libc.unshare(CLONE_NEWNET):
            pytest.skip(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")  # new links stay silent
            ip("link set lo up")
            yield
        finally:
            assert libc.setns(outside.fileno(), CLONE_NEWNET) == 0


def add_cable():
    """Frames sent through the returned socket arrive on the interface `n3`."""
    ip("link add n3 up type veth peer name far")
    ip("link set far up")
    far = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    far.bind(("far", 0))
    return far
