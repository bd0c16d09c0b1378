"""The kit that a station has joined with, and the HTTPS client for its coordinator. It needs no Flower."""

import base64
import http.client
import ssl
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from fl5g_shared.errors import Fl5gError, StateError
from fl5g_shared.federation import check_in
from fl5g_shared.federation.check_in import CheckIn, CheckInReply
from fl5g_shared.federation.kit import Kit
from fl5g_shared.net import Address

TIMEOUT = 5.0
MAX_AHEAD, MAX_BEHIND = 5, 300  # seconds; Flower refuses a node whose clock is further from its own

T = TypeVar("T")


class ContactError(Fl5gError):
    """The coordinator cannot be reached, is not the one in the kit, or does not admit this station."""


class NotEnrolled(ContactError):
    """The coordinator does not know this station's token."""


class Contact(NamedTuple):
    reply: CheckInReply
    clock_offset: float  # by how many seconds this host's clock is surely ahead, or behind if negative
    certificate_expires: float

    @property
    def clock_problem(self) -> str:
        if -MAX_BEHIND < self.clock_offset < MAX_AHEAD:
            return ""
        side = "ahead of" if self.clock_offset > 0 else "behind"
        return (
            f"the station's clock is {abs(self.clock_offset):.0f} s {side} the coordinator's; run NTP on both"
        )


def kit_file(state_dir: Path) -> Path:
    return state_dir / "federation" / "kit.json"


def joined(state_dir: Path) -> Kit | None:
    try:
        return Kit.read(kit_file(state_dir))
    except FileNotFoundError:
        return None


def check_keys(kit: Kit, path: Path) -> None:
    """Refuse a kit whose certificate or key is damaged. This needs the `train` extra."""
    from cryptography import x509
    from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_ssh_private_key

    part = "certificate"
    try:
        _tls_context(kit)
        authority = x509.load_pem_x509_certificate(kit.authority.encode())
        authority.verify_directly_issued_by(authority)
        part = "private key"
        key = load_ssh_private_key(kit.key.encode(), None)
        point = key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
        if point not in base64.b64decode(kit.key.split("-----")[2]):  # a changed secret number still loads
            raise ValueError("the key does not match the public key that is stored with it")
    except (
        ContactError,
        ValueError,
        TypeError,
        NotImplementedError,
        InvalidSignature,
        UnsupportedAlgorithm,
        x509.InvalidVersion,
    ) as error:
        raise StateError(
            f"{path} holds a damaged {part}; copy the kit again, or enrol the station again"
        ) from error


def _tls_context(kit: Kit) -> ssl.SSLContext:
    """Trusts the federation's authority and no other."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(cadata=kit.authority)
    except (ssl.SSLError, ValueError, TypeError) as error:
        raise ContactError("the station's kit holds a damaged certificate; join with a new kit") from error
    return context


class Connection:
    """HTTPS to the kit's coordinator. It connects when it is first used; after a failure, make another."""

    def __init__(self, kit: Kit, timeout: float = TIMEOUT) -> None:
        self._kit = kit
        self._https = http.client.HTTPSConnection(
            *Address.parse(kit.address), timeout=timeout, context=_tls_context(kit)
        )
        self.certificate_expires = self.sent = 0.0

    def call(self, path: str, request: msgspec.Struct | None, reply: type[T], limit: int) -> T:
        """A POST, or without a request a GET. `limit` is the reply's, in bytes."""
        with self.response(path, request, self._kit.token) as response:
            _check_status(self._kit, response.status)
            return msgspec.json.decode(response.read(limit), type=reply)

    @contextmanager
    def response(
        self, path: str, request: msgspec.Struct | None, token: str
    ) -> Iterator[http.client.HTTPResponse]:
        """Whatever its status. A failure to get it, or to read it, is a ContactError."""
        kit = self._kit
        method, body = ("POST", msgspec.json.encode(request)) if request else ("GET", None)
        try:
            if not self.sent:
                self._https.connect()
                expires = (self._https.sock.getpeercert() or {})["notAfter"]
                self.certificate_expires = ssl.cert_time_to_seconds(str(expires))
            self.sent = time.time()
            self._https.request(method, path, body, {"Authorization": f"Bearer {token}"})
            yield self._https.getresponse()
        except ssl.SSLCertVerificationError as error:
            raise ContactError(
                f"the certificate of {kit.address} is refused ({error.verify_message}); check both clocks, "
                "that the kit is from this coordinator, and `fl5g-coordinator renew`"
            ) from error
        except (OSError, http.client.HTTPException, msgspec.DecodeError, UnicodeError) as error:
            raise ContactError(f"cannot reach the coordinator at {kit.address}: {error}") from error

    def close(self) -> None:
        self._https.close()


def contact(kit: Kit, report: CheckIn | None = None) -> Contact:
    """Check in. Without a report this only tests the connection, and the coordinator records nothing."""
    with closing(Connection(kit)) as connection:
        reply = connection.call(check_in.PATH, report, CheckInReply, check_in.MAX_BYTES)
    offset = max(connection.sent - reply.time, 0) + min(time.time() - reply.time, 0)
    return Contact(reply, offset, connection.certificate_expires)


def _check_status(kit: Kit, status: int) -> None:
    if status == HTTPStatus.UNAUTHORIZED:
        raise NotEnrolled(
            f"{kit.name} is not enrolled at {kit.address}, or has been revoked; join with a new kit"
        )
    if status == HTTPStatus.FORBIDDEN:
        raise ContactError(
            f"the coordinator at {kit.address} was restored from a backup and has yet to admit {kit.name}; "
            f"keep the kit, and run `fl5g-coordinator admit {kit.name}` there"
        )
    if status == HTTPStatus.NOT_FOUND:
        raise ContactError(f"the coordinator at {kit.address} runs an earlier release; upgrade it")
    if status != HTTPStatus.OK:
        raise ContactError(f"the coordinator at {kit.address} answered with HTTP status {status}")
