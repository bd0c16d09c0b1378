"""A kit: all that one station needs to join a federation."""

import re
from typing import NamedTuple, Self

from fl5g_shared.cli.config import Name
from fl5g_shared.formats import Stored

_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([A-Za-z0-9][A-Za-z0-9._-]{0,252})):([0-9]{1,5})")


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, written: str) -> Self:
        match = _ADDRESS.fullmatch(written)
        if not match or not 0 < int(match[3]) < 2**16:
            raise ValueError(f"{written!r} is not HOST:PORT, such as fleet.example.net:8443 or [::1]:8443")
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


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
