"""CURVE for ZeroMQ sockets that other hosts can reach: encrypted, and open to enrolled keys only."""

import functools
import ipaddress
import logging
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq
from zmq.utils import z85

from fl5g_shared import keyring
from fl5g_shared.errors import ConfigError, Fl5gError

ZAP_ENDPOINT = "inproc://zeromq.zap.01"

log = logging.getLogger(__name__)


def is_local(endpoint: str) -> bool:
    """Whether only this host can be at the other end."""
    transport, _, address = endpoint.partition("://")
    if transport == "ipc" and address:
        return True
    # SOURCE;HOST:PORT dials HOST. ZeroMQ would take a port above 65535 as some other port.
    host, _, port = address.rpartition(";")[2].rpartition(":")
    if transport != "tcp" or not host or not (port == "*" or (port.isdecimal() and int(port) < 1 << 16)):
        raise ConfigError(f"{endpoint!r} is not an endpoint such as ipc:///path/to/socket or tcp://HOST:PORT")
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host in ("localhost", "lo")


def secure_server(socket: zmq.Socket[Any], endpoint: str, keys_dir: Path) -> None:
    """Call before `bind`. A local endpoint stays plain; any other admits the clients in `keys_dir` alone."""
    socket.ipv6 = "[" in endpoint
    if is_local(endpoint):
        return
    server = keyring.server_key(keys_dir)
    if server is None:
        raise ConfigError(
            f"other hosts can reach {endpoint}, so it needs CURVE keys: "
            "make them with `fl5g-agent keys add NAME --out FILE`"
        )
    _start_admitting(socket.context, keys_dir)
    socket.zap_domain = b"fl5g"
    socket.curve_secretkey = server.secret.encode()
    socket.curve_server = True


def secure_client(socket: zmq.Socket[Any], endpoint: str, key_file: Path | None) -> None:
    """Call before `connect`, with the file that `fl5g-agent keys add` wrote for this client, if any."""
    socket.ipv6 = "[" in endpoint
    if key := client_key(endpoint, key_file):
        socket.curve_serverkey = key.server.encode()
        socket.curve_publickey = key.public.encode()
        socket.curve_secretkey = key.secret.encode()


def client_key(endpoint: str, key_file: Path | None) -> keyring.ClientKey | None:
    if not is_local(endpoint) and key_file is None:
        raise ConfigError(
            f"{endpoint} is not on this host's loopback, so it needs a CURVE key: make one beside the agent "
            "with `fl5g-agent keys add NAME --out FILE`, and pass it here with --key FILE"
        )
    return keyring.ClientKey.read(key_file) if key_file else None


@functools.cache
def _start_admitting(context: zmq.Context[Any], keys_dir: Path) -> None:
    """Bind now and not in the thread: ZeroMQ lets any key in while nobody answers its question."""
    requests: zmq.Socket[bytes] = zmq.Socket(context, zmq.REP)  # not one that `context.destroy` closes
    requests.bind(ZAP_ENDPOINT)
    threading.Thread(target=_admit, args=(requests, keys_dir), name="curve", daemon=True).start()


def _admit(requests: zmq.Socket[bytes], keys_dir: Path) -> None:
    """Answer ZAP requests (ZeroMQ RFC 27) until the context ends, from the keys on disk at that moment."""
    last_refused = b""
    with requests, suppress(zmq.ContextTerminated):
        while True:
            version, number, _domain, address, _identity, _mechanism, key = requests.recv_multipart()
            admitted = _is_enrolled(keys_dir, z85.encode(key).decode())
            if not admitted and key != last_refused:
                log.warning("refused a ZeroMQ client at %s: its key is not enrolled", address.decode())
                last_refused = key
            requests.send_multipart([version, number, b"200" if admitted else b"400", b"", b"", b""])


def _is_enrolled(keys_dir: Path, public: str) -> bool:
    try:
        return public in keyring.clients(keys_dir).values()
    except (Fl5gError, OSError) as error:
        log.error("cannot admit ZeroMQ clients: %s", error)
        return False
