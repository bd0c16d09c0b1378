"""The sensor's TOML file."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from fl5g_shared.cli.config import Settings
from fl5g_shared.net import Address, parse_subnet

GTPU_PORT = 2152
SOURCES = ("interface", "attach", "follow", "netflow")


class SensorSettings(Settings, frozen=True):
    interface: str = ""
    attach: str = ""
    follow: str = ""
    netflow: str = ""
    exporters: tuple[str, ...] = ()
    sampling_rate: Annotated[int, Meta(ge=1, le=10_000_000)] = 1
    to: str = ""
    key: Path | None = None
    name: Annotated[str, Meta(max_length=200)] = ""
    filter: str = ""
    promiscuous: bool = True
    strip_gtpu: bool = True
    gtpu_ports: tuple[Annotated[int, Meta(ge=1, le=65535)], ...] = ()
    capture_buffer_mb: Annotated[int, Meta(ge=1, le=2047)] = 64
    max_flows: Annotated[int, Meta(ge=1024, le=1 << 24)] = 1 << 19
    backlog_flows: Annotated[int, Meta(ge=1)] = 250_000
    argus_memory_mb: int | None = None  # has no effect, and may still be in a file

    def __post_init__(self) -> None:
        if sum(bool(getattr(self, source)) for source in SOURCES) != 1:
            raise ValueError(
                "give either an interface (--interface NAME), an Argus (--attach HOST:PORT), "
                "a log (--follow FILE) or a port for NetFlow (--netflow HOST:PORT)"
            )
        if self.attach:
            self.argus_address()
        if self.netflow:
            self.netflow_address()
        elif self.exporters or self.sampling_rate > 1:
            raise ValueError("`exporters` and `sampling_rate` are for `netflow`")
        for exporter in self.exporters:
            try:
                parse_subnet(exporter)
            except ValueError as error:
                raise ValueError(f"`exporters`: {error}") from None
        if self.attach and self.filter:
            raise ValueError("`filter` is for an interface; give it to the running Argus instead")
        if self.filter and not self.interface:
            raise ValueError("`filter` is for an interface")
        if self.gtpu_ports and (not self.interface or not self.strip_gtpu):
            raise ValueError("`gtpu_ports` is for an interface on which GTP-U is stripped")

    @property
    def source(self) -> str:
        return next(value for name in SOURCES if (value := str(getattr(self, name))))

    def netflow_address(self) -> Address:
        try:
            address = Address.parse(self.netflow, bind=True)
        except ValueError as error:
            raise ValueError(f"`netflow`: {error}") from None
        if not address.port:
            raise ValueError("`netflow` needs a port that exporters can be given, such as 2055")
        return address

    def argus_address(self) -> Address:
        try:
            return Address.parse(self.attach)
        except ValueError as error:
            raise ValueError(f"`attach`: {error}") from None
