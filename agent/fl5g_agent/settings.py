"""The agent's configuration file: a class for each table, and `AgentSettings` for the whole."""

import re
import socket
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Literal, get_args
from urllib.parse import urlsplit

from msgspec import Meta, field

from fl5g_agent.incidents.alert import Phase
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_shared.cli.config import Duration, Name, Settings
from fl5g_shared.net import metrics_address
from fl5g_shared.rules.attacks import Kind

Facility = Literal[
    "user", "daemon", "auth", "local0", "local1", "local2", "local3", "local4", "local5", "local6", "local7"
]
Capacity = Annotated[int, Meta(ge=100, le=1_000_000)]
# The metadata by which a webhook can choose alerts, and the values of those that have a fixed set.
MATCHED: dict[str, tuple[str, ...]] = {
    "phase": get_args(Phase),
    "kind": get_args(Kind),
    "direction": ("inbound", "outbound", "between_subscribers"),
    **dict.fromkeys(("class", "rule", "origin"), ()),
}


class FederationSettings(Settings, frozen=True):
    runtime_host: str = "127.0.0.1"
    runtime_port: Annotated[int, Meta(ge=0, le=65535)] = 0
    nice: Annotated[int, Meta(ge=0, le=19)] = 5
    report_incidents: bool = True
    share: tuple[Literal["victim", "sources", "teids", "subscribers"], ...] = ()  # in those reports
    accept_reviews: bool = True
    accept_policy: bool = True

    def __post_init__(self) -> None:
        if not IPv4Address(self.runtime_host).is_loopback:
            raise ValueError(
                "`runtime_host` must be a loopback address: Flower's Runtime API is not for the network"
            )


class FileSettings(Settings, frozen=True):
    path: Path = Path("eve.json")  # from the state directory, unless absolute
    max_megabytes: Annotated[float, Meta(gt=0)] = 50
    backups: Annotated[int, Meta(ge=1, le=1000)] = 4
    group_readable: bool = False


class SyslogSettings(Settings, frozen=True):
    address: str = "/dev/log"
    facility: Facility = "daemon"

    def __post_init__(self) -> None:
        if not (self.address.startswith("/") or _is_url(self.address, "udp", "tcp")):
            raise ValueError("address must be a socket's path, udp://HOST:PORT or tcp://HOST:PORT")


class WebhookSettings(Settings, frozen=True):
    url: str
    headers: dict[str, str] = {}  # noqa: RUF012
    ca_file: Path | None = None
    timeout: Duration = Duration(10)
    match: dict[str, Annotated[tuple[str, ...], Meta(min_length=1)]] = {}  # noqa: RUF012

    def __post_init__(self) -> None:
        if not _is_url(self.url, "http", "https"):
            raise ValueError("url must be http:// or https:// and a host, in ASCII without spaces")
        if urlsplit(self.url).username is not None:
            raise ValueError("url cannot hold a user or password; set Authorization in headers")
        for name, value in self.headers.items():
            if not (re.fullmatch(r"[A-Za-z0-9_.-]+", name) and re.fullmatch(r"[ -~]*", value)):
                raise ValueError(f"the header {name!r} must be one line of ASCII")
        for key, wanted in self.match.items():
            if key not in MATCHED:
                raise ValueError(f"match has {key!r}, which is not one of {', '.join(MATCHED)}")
            if MATCHED[key] and (unknown := set(wanted) - set(MATCHED[key])):
                raise ValueError(f"match.{key} has {min(unknown)!r}; choose from {', '.join(MATCHED[key])}")
        if self.ca_file and not self.ca_file.is_file():
            raise ValueError(f"ca_file {self.ca_file} is not a file")
        if not self.timeout:
            raise ValueError("timeout must be more than 0")


class OutputSettings(Settings, frozen=True):
    stdout: bool | None = None  # unset: on unless there is another output
    file: FileSettings | None = None
    syslog: SyslogSettings | None = None
    webhook: WebhookSettings | None = None
    webhooks: dict[Name, WebhookSettings] = {}  # noqa: RUF012
    spool_megabytes: Annotated[float, Meta(gt=0, le=1000)] = 8


class ResponseSettings(Settings, frozen=True):
    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    timeout: Duration = Duration(10)
    max_per_minute: Annotated[int, Meta(ge=1, le=10_000)] = 30
    repeat: Duration = Duration(300)

    def __post_init__(self) -> None:
        if not self.command[0] or "\0" in "".join(self.command):
            raise ValueError("command must be a program and its arguments")
        if not 0 < self.timeout <= 3600:
            raise ValueError("timeout must be more than 0, and an hour at most")
        if 0 < self.repeat < 1:
            raise ValueError("repeat must be 0, or at least 1s")


class BufferSettings(Settings, frozen=True):
    per_class: Capacity = 10_000


class HistorySettings(Settings, frozen=True):
    flows_per_hour: Capacity = 20_000
    keep_flows: Duration = Duration.parse("7d")
    keep_incidents: Duration = Duration.parse("90d")
    max_incidents: Annotated[int, Meta(ge=1)] = 5000


class SubscriberSettings(Settings, frozen=True):
    file: Path | None = None
    key_file: Path | None = None


class AgentSettings(Settings, frozen=True):
    host: str = field(default_factory=socket.gethostname)
    listen: str | None = None  # both default to sockets in the state directory
    publish: str | None = None
    metrics: str = "127.0.0.1:9465"
    model: Path | None = None  # used until a federation has delivered one
    incidents: IncidentSettings = field(default_factory=IncidentSettings)
    subscribers: SubscriberSettings = field(default_factory=SubscriberSettings)
    outputs: OutputSettings = field(default_factory=OutputSettings)
    response: ResponseSettings | None = None
    buffer: BufferSettings = field(default_factory=BufferSettings)
    history: HistorySettings = field(default_factory=HistorySettings)
    federation: FederationSettings = field(default_factory=FederationSettings)

    def __post_init__(self) -> None:
        metrics_address(self.metrics)


def _is_url(text: str, *schemes: str) -> bool:
    parts = urlsplit(text)
    host = (parts.hostname or "").encode("idna")
    return bool(re.fullmatch(r"[!-~]+", text) and parts.scheme in schemes and host and parts.port != 0)
