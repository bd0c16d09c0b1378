"""A station's key pair. This needs the `train` extra."""

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat


def new_private_key() -> str:
    """A private key as a SuperNode reads it."""
    key = ec.generate_private_key(ec.SECP384R1())
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption()).decode()


def public_key(private_key: str) -> str:
    """As that SuperNode will present it."""
    key = serialization.load_ssh_private_key(private_key.encode(), None).public_key()
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


def is_public_key(text: str) -> bool:
    """Whether `public_key` could return it. Keys are compared as text, so each must have one spelling."""
    try:
        key = serialization.load_pem_public_key(text.encode())
    except (ValueError, UnsupportedAlgorithm):
        return False
    if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP384R1)):
        return False
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode() == text
