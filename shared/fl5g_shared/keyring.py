"""CURVE keys on disk: an agent's own, those of its enrolled clients, and the file that each client holds."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import zmq

from fl5g_shared.errors import ConfigError, StateError
from fl5g_shared.process.names import checked_name
from fl5g_shared.process.state import locked
from fl5g_shared.process.stored import Stored

Z85 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}\Z")]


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
    """The keys to admit. A file that cannot be read admits nobody, and costs no other client its place."""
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
