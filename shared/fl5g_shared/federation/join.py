"""The request with which a station enrols itself. It carries a bulk kit's secret as its bearer token.

The reply is 204, or a refusal with its cause as plain text. Repeating a request changes nothing.
"""

import hashlib
from typing import Annotated

from msgspec import Meta, Struct

from fl5g_shared.cli.config import Name

PATH = "/v1/station/join"
MAX_BYTES = 2048


class JoinRequest(Struct, frozen=True):
    """Nothing here lets its reader impersonate the station."""

    name: Name
    public_key: str
    token_digest: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


def digest(secret: str) -> str:
    """What the coordinator keeps of a token, or of a bulk kit's secret."""
    return hashlib.sha256(secret.encode()).hexdigest()


def kit_id(secret: str) -> str:
    """The name by which a bulk kit is listed and revoked."""
    return digest(secret)[:12]
