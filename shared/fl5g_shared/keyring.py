"""CURVE keys on disk: an agent's own, those of the clients it has enrolled, and the file each client holds."""

import re
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import zmq

from fl5g_shared.errors import ConfigError, StateError
from fl5g_shared.state import write_atomically

FORMAT = 1
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")

Z85 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}\Z")]


class _Stored(msgspec.Struct):
    format: int


class PublicKey(_Stored):
    public: Z85


class KeyPair(PublicKey):
    secret: Z85


class ClientKey(KeyPair):
    server: Z85


K = TypeVar("K", bound=_Stored)


def keys_dir(state_dir: Path) -> Path:
    return state_dir / "keys"


def server_key(directory: Path) -> KeyPair | None:
    path = directory / "server.key"
    return _read(KeyPair, path) if path.exists() else None


def read_client_key(path: Path) -> ClientKey:
    return _read(ClientKey, path)


def clients(directory: Path) -> dict[str, str]:
    """The public key of each enrolled client, by name."""
    return {path.stem: _read(PublicKey, path).public for path in sorted(directory.glob("*.pub"))}


def enroll(directory: Path, name: str) -> ClientKey:
    """Admit a new client, making the agent's own key first if it has none. The client's secret is not kept."""
    path = _client_path(directory, name)
    if path.exists():
        raise ConfigError(f"{name} already has a key; `fl5g-agent keys remove {name}` makes room for another")
    directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory.mkdir(mode=0o700, exist_ok=True)
    server = server_key(directory)
    if server is None:
        server = _new_pair()
        write(directory / "server.key", server)
    client = _new_pair()
    write(path, PublicKey(FORMAT, client.public))
    return ClientKey(FORMAT, client.public, client.secret, server.public)


def remove(directory: Path, name: str) -> None:
    try:
        _client_path(directory, name).unlink()
    except FileNotFoundError:
        raise ConfigError(f"no client is named {name}; see `fl5g-agent keys list`") from None


def write(path: Path, key: PublicKey) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(key)) + b"\n")


def _client_path(directory: Path, name: str) -> Path:
    if not NAME.fullmatch(name):
        raise ConfigError(
            f"{name!r} is not a name: use up to 64 letters, digits, dots, dashes and underscores"
        )
    return directory / f"{name}.pub"


def _new_pair() -> KeyPair:
    public, secret = zmq.curve_keypair()
    return KeyPair(FORMAT, public.decode(), secret.decode())


def _read(kind: type[K], path: Path) -> K:
    text = path.read_bytes()
    try:
        if msgspec.json.decode(text, type=_Stored).format > FORMAT:
            raise StateError(f"{path} was made by a newer release of fl5g; upgrade this one")
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise StateError(f"{path} is not a key from `fl5g-agent keys add`: {error}") from error
