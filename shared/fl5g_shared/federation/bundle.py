"""The Flower app: its bundle, and how its messages hold a request or a reply.

The bundle has no code, only the names of the installed apps. Stations refuse any other, so its bytes
must stay the same from one release to the next.
"""

import functools

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.cli.build import build_fab_from_files

RECORD = "fl5g"  # the one record in a Flower message, and the one key in that record

PYPROJECT = b"""\
[project]
name = "fl5g"
version = "1.0.0"
description = "Names the apps that fl5g installs"
license = "Apache-2.0"

[tool.flwr.app]
publisher = "fl5g"

[tool.flwr.app.components]
serverapp = "fl5g_coordinator.link.server_app:app"
clientapp = "fl5g_agent.federation.client_app:app"
"""


@functools.cache
def bundle() -> bytes:
    return build_fab_from_files({"pyproject.toml": PYPROJECT})[0]


def content_of(data: bytes) -> RecordDict:
    return RecordDict({RECORD: ConfigRecord({RECORD: data})})


def payload(message: Message) -> bytes:
    data = message.content.config_records[RECORD][RECORD]
    if not isinstance(data, bytes):
        raise TypeError("the message does not hold bytes")
    return data
