"""Taking up an endpoint without taking anything that belongs to somebody else."""

import os
import socket
import stat
from pathlib import Path

import zmq

from fl5g_shared import curve, keyring
from fl5g_shared.errors import ConfigError
from fl5g_shared.process.state import socket_path


def bind(bound: zmq.Socket[bytes], endpoint: str, state_dir: Path) -> str:
    """Return the endpoint, with the port that was picked if it ends in `:*`."""
    curve.secure_server(bound, endpoint, keyring.keys_dir(state_dir))
    try:
        if endpoint.startswith("ipc://"):
            path = _vacated(endpoint)
            bound.bind(f"ipc://{socket_path(path)}")
            _share(path)
        else:
            bound.bind(endpoint)
    except zmq.ZMQError as error:
        raise ConfigError(f"cannot listen on {endpoint}: {error.strerror}") from error
    return bound.get_string(zmq.LAST_ENDPOINT) if endpoint.endswith((":*", ":0")) else endpoint


def unix_listener(endpoint: str) -> socket.socket:
    path = _vacated(endpoint)
    try:
        listener = socket.create_server(socket_path(path), family=socket.AF_UNIX)
    except OSError as error:
        raise ConfigError(f"cannot listen on {endpoint}: {os.strerror(error.errno or 0)}") from error
    _share(path)
    return listener


def _vacated(endpoint: str) -> Path:
    """The socket's path, or where a link there leads, cleared of what a past run left."""
    name = endpoint.removeprefix("ipc://")
    if name.startswith(("@", "*")):
        raise ConfigError(f"cannot listen on {endpoint}: give a path, so that permissions guard the socket")
    path = Path(os.path.realpath(name))
    if path.exists() and not path.is_socket():
        raise ConfigError(f"cannot listen on {endpoint}: a file is there, which would be lost")
    with socket.socket(socket.AF_UNIX) as probe:
        if path.exists() and probe.connect_ex(socket_path(path)) == 0:
            raise ConfigError(f"cannot listen on {endpoint}: something listens there already")
    path.unlink(missing_ok=True)
    return path


def _share(path: Path) -> None:
    """Let in the group of a setgid folder: that is how a sensor under another user gets in."""
    if path.parent.stat().st_mode & stat.S_ISGID:
        path.chmod(0o660)
