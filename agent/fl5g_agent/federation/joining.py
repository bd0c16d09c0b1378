"""Joining with a bulk kit: the station makes its own key and token, and has the coordinator enrol them."""

import secrets
from contextlib import closing
from http import HTTPStatus
from pathlib import Path

from fl5g_agent.federation import client
from fl5g_shared.cli.display import printable
from fl5g_shared.federation import join, keys
from fl5g_shared.federation.kit import BulkKit, Kit

TIMEOUT = 60.0  # a whole fleet may be joining at once
_DRAFT = ".joining"


class JoinRefused(client.ContactError):
    """The coordinator has answered, and has enrolled nothing."""


def own_kit(bulk: BulkKit, name: str) -> Kit:
    key, token = keys.new_private_key(), secrets.token_hex(32)
    return Kit(bulk.federation, name, bulk.address, bulk.authority, key, token, join.kit_id(bulk.secret))


def request_enrolment(bulk: BulkKit, own: Kit) -> None:
    """Only the public key and the token's digest are sent."""
    request = join.JoinRequest(own.name, keys.public_key(own.key), join.digest(own.token))
    with (
        closing(client.Connection(own, TIMEOUT)) as connection,
        connection.response(join.PATH, request, bulk.secret) as response,
    ):
        cause = printable(response.read(join.MAX_BYTES).decode(errors="replace"))
    if response.status == HTTPStatus.NOT_FOUND:
        raise JoinRefused(f"the coordinator at {own.address} takes no bulk kits; upgrade it")
    if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        raise JoinRefused(f"the coordinator at {own.address} refused {own.name}: {cause}")
    if response.status != HTTPStatus.NO_CONTENT:
        raise client.ContactError(
            f"the coordinator at {own.address} answered with HTTP status {response.status}: {cause}"
        )


def enrol(bulk: BulkKit, own: Kit, target: Path) -> None:
    """Write the station's kit to `target`, once the coordinator has enrolled it.

    Until then it is a draft on the disk. If the reply is lost, the next try sends the same key, which the
    coordinator knows.
    """
    draft = target.with_name(f"{own.bulk_kit}-{own.name}{_DRAFT}")
    if is_repeat := draft.exists():
        own = Kit.read(draft)
    else:
        own.write(draft)
    try:
        request_enrolment(bulk, own)
    except JoinRefused:
        if not is_repeat:
            draft.unlink()
        raise
    own.write(target)
    for path in target.parent.glob(f"*{_DRAFT}"):
        path.unlink()
