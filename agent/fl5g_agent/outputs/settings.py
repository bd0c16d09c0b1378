"""The `[outputs]` table of the agent's configuration."""

import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta

from fl5g_shared.process.config import Duration, Settings

Facility = Literal[
    "user", "daemon", "auth", "local0", "local1", "local2", "local3", "local4", "local5", "local6", "local7"
]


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

    def __post_init__(self) -> None:
        if not _is_url(self.url, "http", "https"):
            raise ValueError("url must be http:// or https:// and a host, in ASCII without spaces")
        if urlsplit(self.url).username is not None:
            raise ValueError("url cannot hold a user or password; set Authorization in headers")
        for name, value in self.headers.items():
            if not (re.fullmatch(r"[A-Za-z0-9_.-]+", name) and re.fullmatch(r"[ -~]*", value)):
                raise ValueError(f"the header {name!r} must be one line of ASCII")
        if self.ca_file and not self.ca_file.is_file():
            raise ValueError(f"ca_file {self.ca_file} is not a file")
        if not self.timeout:
            raise ValueError("timeout must be more than 0")


class OutputSettings(Settings, frozen=True):
    stdout: bool | None = None  # unset: on unless there is another output
    file: FileSettings | None = None
    syslog: SyslogSettings | None = None
    webhook: WebhookSettings | None = None
    spool_megabytes: Annotated[float, Meta(gt=0, le=1000)] = 8


def _is_url(text: str, *schemes: str) -> bool:
    parts = urlsplit(text)
    host = (parts.hostname or "").encode("idna")
    return bool(re.fullmatch(r"[!-~]+", text) and parts.scheme in schemes and host and parts.port != 0)
