"""Ports to listen on."""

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
