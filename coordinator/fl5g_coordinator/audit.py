"""The audit log: who changed what, through the console or a command."""

import os
import pwd
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fl5g_shared.cli.display import printable
from fl5g_shared.database import Database

AUDIT = Database(
    "audit.db",
    """CREATE TABLE IF NOT EXISTS entries (
        number INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, who TEXT, action TEXT, detail TEXT)""",
)
MAX_ENTRIES = 100_000
MAX_DETAIL = 1000


class Entry(NamedTuple):
    number: int
    time: float
    who: str
    action: str
    detail: str


def local_user() -> str:
    """Who runs this command, in a form that no token's name can have."""
    name = str(os.getuid())
    with suppress(KeyError):
        name = pwd.getpwuid(os.getuid()).pw_name
    return f"{os.environ.get('SUDO_USER', name) if os.getuid() == 0 else name} (shell)"


def record(state_dir: Path, who: str, action: str, detail: str = "") -> None:
    """`action` is named as the command is, such as "model pin"."""
    with AUDIT.writing(state_dir) as db:
        row = time.time(), who, action, printable(detail[:MAX_DETAIL])
        number = db.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?)", row).lastrowid
        db.execute("DELETE FROM entries WHERE number <= ? - ?", (number, MAX_ENTRIES))


def record_command(state_dir: Path, action: str, detail: str = "") -> None:
    record(state_dir, local_user(), action, detail)


def latest(state_dir: Path, count: int, before: int = 2**62) -> list[Entry]:
    """Newest first."""
    with AUDIT.reading(state_dir) as db:
        rows = db.execute("SELECT * FROM entries WHERE number < ? ORDER BY 1 DESC LIMIT ?", (before, count))
        return [Entry(*row) for row in rows]
