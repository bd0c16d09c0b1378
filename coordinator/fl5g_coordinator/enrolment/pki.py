"""A federation's name, address and certificates.

Stations hold a long-lived authority's certificate, and the gateway serves a short-lived one signed by it.
"""

import datetime
import ipaddress
import time
from pathlib import Path

import cryptography.hazmat.backends.openssl  # noqa: F401  (else loaded on first use, perhaps in `as_owner`)
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fl5g_shared.cli.config import Name
from fl5g_shared.errors import StateError
from fl5g_shared.federation import keys
from fl5g_shared.files import write_atomically
from fl5g_shared.formats import Stored
from fl5g_shared.net import Address

FOLDER = "trust"
IDENTITY = "federation.json"
AUTHORITY_DAYS = 30 * 365
SERVER_DAYS = 365
RENEW_WITHIN_DAYS = 90
_BACKDATED = datetime.timedelta(days=1)


class FederationInfo(Stored):
    WHAT = "a federation's identity"

    federation: Name
    address: str

    def __post_init__(self) -> None:
        Address.parse(self.address)


def identity(state_dir: Path) -> FederationInfo:
    try:
        return FederationInfo.read(state_dir / IDENTITY)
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
    if not is_intact(pem, authority=pem):
        raise StateError(f"{path} is damaged; only a backup has another copy of it")
    return pem


def certificate_file(state_dir: Path) -> Path:
    return state_dir / FOLDER / "gateway.pem"


def establish(state_dir: Path, federation: str, address: Address) -> None:
    """The identity is written last: a directory without one is not yet a federation."""
    (state_dir / FOLDER).mkdir(mode=0o700, exist_ok=True)
    write_atomically(authority_file(state_dir), new_authority(federation))
    _issue(state_dir, address)
    FederationInfo(federation, str(address)).write(state_dir / IDENTITY)


def renew(state_dir: Path) -> None:
    """Replace the gateway's key and certificate. Stations trust the authority, so their kits stay good."""
    _issue(state_dir, Address.parse(identity(state_dir).address))


def check_certificate(state_dir: Path) -> None:
    expiry(certificate_file(state_dir), authority(state_dir))


def renewal_due(state_dir: Path) -> bool:
    left = expiry(certificate_file(state_dir)) - time.time()
    return left < RENEW_WITHIN_DAYS * 86400


def _issue(state_dir: Path, address: Address) -> None:
    write_atomically(certificate_file(state_dir), issue(authority(state_dir), address.host))


def new_authority(name: str) -> bytes:
    """A key and its self-signed certificate, as one PEM text."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = _subject(f"fl5g {name}")
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    certificate = (
        _draft(subject, subject, key, AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
        .sign(key, hashes.SHA256())
    )
    return _pem(key, certificate)


def issue(authority: bytes, host: str, days: float = SERVER_DAYS) -> bytes:
    """A new key and a server certificate for `host`, as one PEM text, so that one rename replaces both."""
    signer = serialization.load_pem_private_key(authority, None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _draft(_subject("fl5g coordinator"), x509.load_pem_x509_certificate(authority).subject, key, days)
        .add_extension(x509.SubjectAlternativeName([_host_name(host)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False)
        .sign(signer, hashes.SHA256())
    )
    return _pem(key, certificate)


def without_key(pem: bytes) -> bytes:
    return x509.load_pem_x509_certificate(pem).public_bytes(serialization.Encoding.PEM)


def is_intact(pem: bytes, authority: bytes | None = None) -> bool:
    """Whether it holds a key and that key's certificate, signed by the authority if one is given."""
    try:
        key, certificate = serialization.load_pem_private_key(pem, None), x509.load_pem_x509_certificate(pem)
        if authority is not None:
            certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(authority))
        return isinstance(key, ec.EllipticCurvePrivateKey) and key.public_key() == certificate.public_key()
    except (ValueError, TypeError, UnsupportedAlgorithm, InvalidSignature, x509.InvalidVersion):
        return False


def expiry(path: Path, authority: bytes | None = None) -> float:
    """Of the server certificate in a file, which must be intact."""
    pem = path.read_bytes()
    if not is_intact(pem, authority):
        raise StateError(f"{path} is damaged; `fl5g-coordinator renew` makes a new one")
    return x509.load_pem_x509_certificate(pem).not_valid_after_utc.timestamp()


def new_station_key() -> tuple[str, str]:
    """The private and the public key."""
    key = keys.new_private_key()
    return key, keys.public_key(key)


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: float
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _BACKDATED,
        not_valid_after=now + datetime.timedelta(days=days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _pem(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> bytes:
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private + certificate.public_bytes(pem)
