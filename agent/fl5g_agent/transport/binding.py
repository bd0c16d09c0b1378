"""Taking up an endpoint without taking anything that belongs to somebody else."""

import errno
import fcntl
import ipaddress
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from fl5g_shared import curve
from fl5g_shared.errors import ConfigError
from fl5g_shared.net import socket_path

_SIOCGIFADDR = 0x8915
_ABSENT = errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT


def listen(endpoint: str) -> tuple[list[socket.socket], str]:
    """The listening sockets, and the endpoint with the port that was picked if it ends in `:*`."""
    with _explained(endpoint):
        if endpoint.startswith("ipc://"):
            sockets = [_bind_unix(endpoint)]
        else:
            host, port = curve.host_and_port(endpoint)
            sockets = _bind_tcp(host, port)
            if not port:
                picked = sockets[0].getsockname()[1]
                endpoint = f"{endpoint.rpartition(':')[0].replace('*', '0.0.0.0')}:{picked}"
        for one in sockets:
            one.listen(socket.SOMAXCONN)
            one.setblocking(False)
    return sockets, endpoint


def check(endpoint: str, state_dir: Path) -> None:
    """Fail where `listen` would, except that the endpoint may be in use: the agent itself may be running."""
    if not curve.is_local(endpoint):
        curve.require_server_key(curve.keys_dir(state_dir), endpoint)
    with _explained(endpoint):
        if endpoint.startswith("ipc://"):
            check_folder(_unix_path(endpoint).parent, state_dir)
            return
        try:
            for one in _bind_tcp(*curve.host_and_port(endpoint)):
                one.close()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise


def check_folder(folder: Path, state_dir: Path) -> None:
    """Raise OSError unless a file can be made there, once a start has made the state directory."""
    if not folder.exists() and state_dir.resolve().is_relative_to(folder.resolve()):
        return
    if not folder.is_dir():
        raise OSError(f"there is no folder {folder}")
    if not os.access(folder, os.W_OK | os.X_OK, effective_ids=True):
        raise OSError(f"the agent's user may not write in {folder}")


@contextmanager
def _explained(endpoint: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if (error.errno or 0) > 0 else error.strerror or error  # type: ignore[arg-type]
        raise ConfigError(f"cannot listen on {endpoint}: {cause}") from error


def _bind_tcp(host: str, port: int) -> list[socket.socket]:
    """One socket for each of the host's addresses that this machine has."""
    sockets = []
    with ExitStack() as undo:
        for family, (address, _, *scope) in _addresses(host):
            try:
                one = undo.enter_context(socket.socket(family))
                one.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                if family == socket.AF_INET6:
                    one.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, host == "*")
                one.bind((address, port, *scope))
            except OSError as error:
                if error.errno not in _ABSENT:
                    raise
            else:
                sockets.append(one)
                port = one.getsockname()[1]
        if not sockets:
            raise OSError("this host has no such address")
        undo.pop_all()
    return sockets


def _addresses(host: str) -> list[tuple[int, Any]]:
    names = ["0.0.0.0", "::"] if host == "*" else _of_interface(host) or [host]
    found = [one for name in names for one in socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)]
    return list(dict.fromkeys((family, address) for family, *_, address in found))


def _of_interface(name: str) -> list[str]:
    addresses = []
    with suppress(OSError), socket.socket() as probe:
        socket.if_nametoindex(name.partition(":")[0])
        request = name.encode().ljust(40, b"\0")
        addresses.append(socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24]))
    with suppress(FileNotFoundError):
        for digits, *_, owner in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            if owner == name and not (address := ipaddress.IPv6Address(int(digits, 16))).is_link_local:
                addresses.append(str(address))
    return addresses


def _bind_unix(endpoint: str) -> socket.socket:
    path = _unix_path(endpoint)
    with socket.socket(socket.AF_UNIX) as probe:
        if path.exists() and probe.connect_ex(socket_path(path)) == 0:
            raise OSError("something listens there already")
    path.unlink(missing_ok=True)  # what a past run left
    listener = socket.create_server(socket_path(path), family=socket.AF_UNIX)
    if path.parent.stat().st_mode & stat.S_ISGID:  # that is how a sensor under another user gets in
        path.chmod(0o660)
    return listener


def _unix_path(endpoint: str) -> Path:
    """The socket's path, or where a link there leads."""
    name = endpoint.removeprefix("ipc://")
    if name.startswith(("@", "*")):
        raise OSError("give a path, so that permissions guard the socket")
    path = Path(os.path.realpath(name))
    if path.exists() and not path.is_socket():
        raise OSError("a file is there, which would be lost")
    return path
