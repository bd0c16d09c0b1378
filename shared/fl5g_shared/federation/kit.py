"""Kits: all that a station needs to join a federation."""

import codecs
from pathlib import Path

from fl5g_shared.cli.config import Name
from fl5g_shared.formats import Stored
from fl5g_shared.net import Address


class Kit(Stored, omit_defaults=True):
    """For one station."""

    WHAT = "a kit from `fl5g-coordinator enroll`"

    federation: Name
    name: Name
    address: str
    authority: str  # the certificate that the coordinator's own must be signed by, as PEM
    key: str  # the SuperNode's private key, in OpenSSH's format
    token: Name  # names the station when it checks in
    bulk_kit: str = ""  # its id, if the station made this kit from one

    def __post_init__(self) -> None:
        Address.parse(self.address)


class BulkKit(Stored):
    """For many stations. Each makes its own key and token, and asks the coordinator to enrol them."""

    WHAT = Kit.WHAT

    federation: Name
    address: str
    authority: str
    secret: Name

    def __post_init__(self) -> None:
        Address.parse(self.address)


def read_kit(path: Path) -> Kit | BulkKit:
    """Either kind. The file is read once, as it may be a pipe."""
    with path.open("rb") as file:
        text = file.read(Kit.MAX_BYTES).removeprefix(codecs.BOM_UTF8)
    return BulkKit.decode(text, path) if b'"secret":' in text else Kit.decode(text, path)
