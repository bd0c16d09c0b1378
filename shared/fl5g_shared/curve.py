"""CURVE for ZeroMQ endpoints that other hosts can reach: the keys on disk, and the sockets that use them.

The agent keeps its own key pair and the public key of each enrolled client. Each client holds one key file.
"""

import functools
import ipaddress
import logging
import socket as sockets
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import zmq
from zmq.utils import z85

from fl5g_shared.cli.config import checked_name
from fl5g_shared.errors import ConfigError, StateError
from fl5g_shared.files import locked
from fl5g_shared.formats import Stored
from fl5g_shared.net import Address

ZAP_ENDPOINT = "inproc://zeromq.zap.01"

Z85 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}\Z")]
log = logging.getLogger(__name__)


class PublicKey(Stored):
    WHAT = "a key from `fl5g-agent keys add`"

    public: Z85


class KeyPair(PublicKey):
    secret: Z85


class ClientKey(KeyPair):
    server: Z85


def keys_dir(state_dir: Path) -> Path:
    return state_dir / "keys"


def server_key(directory: Path) -> KeyPair | None:
    path = directory / "server.key"
    return KeyPair.read(path) if path.exists() else None


def clients(directory: Path) -> dict[str, str]:
    """The public key of each enrolled client, by name."""
    return {path.stem: PublicKey.read(path).public for path in sorted(directory.glob("*.pub"))}


def enrolled(directory: Path) -> set[str]:
    """The keys to admit. A file that cannot be read is skipped, so the other clients still get in."""
    keys = set()
    for path in directory.glob("*.pub"):
        with suppress(StateError, OSError):  # `clients` reports it
            keys.add(PublicKey.read(path).public)
    return keys


def enroll(directory: Path, name: str) -> ClientKey:
    """Admit a new client, whose secret is not kept here. The agent's own key is made with the first."""
    path = _client_path(directory, name)
    directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory.mkdir(mode=0o700, exist_ok=True)
    with locked(directory):
        if path.exists():
            raise ConfigError(f"{name} already has a key; `fl5g-agent keys remove {name}` makes room")
        server = server_key(directory)
        if server is None:
            server = _new_pair()
            server.write(directory / "server.key")
        client = _new_pair()
        PublicKey(client.public).write(path)
    return ClientKey(client.public, client.secret, server.public)


def remove(directory: Path, name: str) -> None:
    try:
        _client_path(directory, name).unlink()
    except FileNotFoundError:
        raise ConfigError(f"no client is named {name}; see `fl5g-agent keys list`") from None


def _client_path(directory: Path, name: str) -> Path:
    return directory / f"{checked_name(name)}.pub"


def _new_pair() -> KeyPair:
    public, secret = zmq.curve_keypair()
    return KeyPair(public.decode(), secret.decode())


def host_and_port(endpoint: str) -> Address:
    """Of a `tcp://` endpoint. The port is 0 for `*`."""
    if not endpoint.startswith("tcp://"):
        raise ConfigError(f"{endpoint!r} is not an endpoint such as ipc:///path/to/socket or tcp://HOST:PORT")
    try:  # SOURCE;HOST:PORT dials HOST
        return Address.parse(endpoint.removeprefix("tcp://").rpartition(";")[2], bind=True)
    except ValueError as error:
        raise ConfigError(f"{endpoint!r} is not an endpoint: {error}") from None


def is_local(endpoint: str) -> bool:
    """Whether only this host can be at the other end. Such an endpoint stays plain; any other needs keys."""
    if endpoint.startswith("ipc://") and endpoint != "ipc://":
        return True
    host, _ = host_and_port(endpoint)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in ("localhost", "lo")


def require_server_key(keys_dir: Path, endpoint: str = "this endpoint") -> KeyPair:
    if (key := server_key(keys_dir)) is None:
        raise ConfigError(
            f"other hosts can reach {endpoint}, so it needs CURVE keys: "
            "make them with `fl5g-agent keys add NAME --out FILE`"
        )
    return key


def make_server(socket: zmq.Socket[Any], keys_dir: Path, peer: str) -> None:
    """Admit the clients in `keys_dir` alone. Each message's `User-Id` is its sender's key."""
    socket.curve_secretkey = require_server_key(keys_dir).secret.encode()
    _start_zap_handler(socket.context, keys_dir)
    socket.zap_domain = peer.encode()  # for the log
    socket.curve_server = True


def secure_client(socket: zmq.Socket[Any], endpoint: str, key_file: Path | None) -> None:
    """Call before `connect`, with the file that `fl5g-agent keys add` wrote for this client, if any."""
    key = client_key(endpoint, key_file)
    socket.ipv6 = endpoint.startswith("tcp://") and _has_only_ipv6(host_and_port(endpoint).host)
    if key:
        socket.curve_serverkey = key.server.encode()
        socket.curve_publickey = key.public.encode()
        socket.curve_secretkey = key.secret.encode()


def client_key(endpoint: str, key_file: Path | None) -> ClientKey | None:
    if not is_local(endpoint) and key_file is None:
        raise ConfigError(
            f"{endpoint} is not on this host's loopback, so it needs a CURVE key: make one beside the agent "
            "with `fl5g-agent keys add NAME --out FILE`, and pass it here with --key FILE"
        )
    return ClientKey.read(key_file) if key_file else None


def _has_only_ipv6(host: str) -> bool:
    """ZeroMQ dials one address of a name, and with IPv6 switched on would never try its IPv4 one."""
    try:
        return all(family == sockets.AF_INET6 for family, *_ in sockets.getaddrinfo(host, None))
    except sockets.gaierror:
        return ":" in host


@functools.cache
def _start_zap_handler(context: zmq.Context[Any], keys_dir: Path) -> None:
    """Bind now and not in the thread: ZeroMQ admits every key while no ZAP handler is bound."""
    requests: zmq.Socket[bytes] = zmq.Socket(context, zmq.REP)  # not one that `context.destroy` closes
    requests.bind(ZAP_ENDPOINT)
    threading.Thread(
        target=_answer_zap_requests, args=(requests, keys_dir), name="curve", daemon=True
    ).start()


def _answer_zap_requests(requests: zmq.Socket[bytes], keys_dir: Path) -> None:
    """Answer ZAP requests (ZeroMQ RFC 27) until the context ends, from the keys on disk at that moment."""
    last_refused = b""
    with requests, suppress(zmq.ContextTerminated):
        while True:
            version, number, peer, _address, _identity, _mechanism, raw = requests.recv_multipart()
            key = z85.encode(raw)
            admitted = key.decode() in enrolled(keys_dir)
            if not admitted and key != last_refused:
                log.warning("refused a ZeroMQ client at %s: its key is not enrolled", peer.decode())
                last_refused = key
            requests.send_multipart([version, number, b"200" if admitted else b"400", b"", key, b""])
