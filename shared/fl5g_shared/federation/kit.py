"""A kit: all that one station needs to join a federation."""

from fl5g_shared.cli.config import Name
from fl5g_shared.formats import Stored
from fl5g_shared.net import Address


class Kit(Stored):
    WHAT = "a kit from `fl5g-coordinator enroll`"

    federation: Name
    name: Name
    address: str
    authority: str  # the certificate that the coordinator's own must be signed by, as PEM
    key: str  # the SuperNode's private key, in OpenSSH's format
    token: Name  # names the station when it checks in

    def __post_init__(self) -> None:
        Address.parse(self.address)
