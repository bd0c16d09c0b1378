"""Picking a port for a child process to listen on."""

import socket


def free_port(host: str = "127.0.0.1", wanted: int = 0) -> int:
    """The wanted port, or any if that is 0. Raises OSError if it is taken."""
    with socket.create_server((host, wanted)) as probe:
        return int(probe.getsockname()[1])
