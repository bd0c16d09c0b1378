"""Whom a coordinator is to its stations: its federation's name, its address and its certificates."""

import time
from pathlib import Path

from fl5g_coordinator.enrolment import certificates
from fl5g_shared.errors import StateError
from fl5g_shared.federation.kit import Address
from fl5g_shared.process.names import Word
from fl5g_shared.process.state import write_atomically
from fl5g_shared.process.stored import Stored

FOLDER = "trust"
IDENTITY = "federation.json"


class Identity(Stored):
    WHAT = "a federation's identity"

    federation: Word
    address: str

    def __post_init__(self) -> None:
        Address.parse(self.address)


def identity(state_dir: Path) -> Identity:
    try:
        return Identity.read(state_dir / IDENTITY)
    except FileNotFoundError:
        raise StateError(
            f"{state_dir} holds no federation; start one with `fl5g-coordinator init --address HOST:PORT`"
        ) from None


def require_vacant(state_dir: Path) -> None:
    if (state_dir / IDENTITY).exists():
        raise StateError(
            f"{state_dir} already holds a federation; choose another --state-dir, or move it away"
        )


def authority_file(state_dir: Path) -> Path:
    return state_dir / FOLDER / "authority.pem"


def authority(state_dir: Path) -> bytes:
    """Its key and certificate, as PEM."""
    path = authority_file(state_dir)
    pem = path.read_bytes()
    if not certificates.is_whole(pem, authority=pem):
        raise StateError(f"{path} is damaged; only a backup has another copy of it")
    return pem


def certificate_file(state_dir: Path) -> Path:
    return state_dir / FOLDER / "gateway.pem"


def establish(state_dir: Path, federation: str, address: Address) -> None:
    """The identity is written last: a directory without one is not yet a federation."""
    (state_dir / FOLDER).mkdir(mode=0o700, exist_ok=True)
    write_atomically(authority_file(state_dir), certificates.new_authority(federation))
    _issue(state_dir, address)
    Identity(federation, str(address)).write(state_dir / IDENTITY)


def renew(state_dir: Path) -> None:
    """Replace the gateway's key and certificate. Stations trust the authority, so their kits stay good."""
    _issue(state_dir, Address.parse(identity(state_dir).address))


def check_certificate(state_dir: Path) -> None:
    certificates.expiry(certificate_file(state_dir), authority(state_dir))


def renewal_due(state_dir: Path) -> bool:
    left = certificates.expiry(certificate_file(state_dir)) - time.time()
    return left < certificates.RENEW_WITHIN_DAYS * 86400


def _issue(state_dir: Path, address: Address) -> None:
    write_atomically(certificate_file(state_dir), certificates.issue(authority(state_dir), address.host))
