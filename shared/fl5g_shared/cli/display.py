"""`status` for both roles: JSON for programs, tables for people."""

import argparse
import json
import re
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, NamedTuple

from fl5g_shared.errors import StateError

if TYPE_CHECKING:
    from rich.console import RenderableType

Status = dict[str, Any]

# A number under a name that ends in one of these words identifies something; any other is an amount.
_IDENTIFIER = re.compile(r"(?:^|[ _])(?:id|pid|port|version|model|round|label|signature)$", re.IGNORECASE)


class Section(NamedTuple):
    """A titled table. Without `columns` it is a list of names and values."""

    title: str
    rows: Iterable[Sequence[object]]
    columns: Sequence[str] = ()


def add_status_flags(parser: argparse.ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON object")
    form.add_argument("--watch", action="store_true", help="redraw every second until Ctrl-C")


def show_status(
    args: argparse.Namespace, fetch: Callable[[], Status], lay_out: Callable[[Status], Iterable[Section]]
) -> int:
    """`fetch` raises StateError when nothing runs; `--watch` shows that and keeps trying."""
    if args.json:
        print(json.dumps(fetch()))
    elif args.watch:
        _watch(lambda: lay_out(fetch()))
    else:
        show(lay_out(fetch()))
    return 0


def show(sections: Iterable[Section]) -> None:
    from rich.console import Console

    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(render(sections))


def render(sections: Iterable[Section]) -> "RenderableType":
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    parts: list[RenderableType] = []
    for title, rows, columns in sections:
        table = Table(box=None, show_header=bool(columns), header_style="dim", padding=(0, 0, 0, 2))
        for name in columns or ("", ""):
            table.add_column(Text(name), overflow="fold")
        for row in rows:
            names = chain(columns, repeat(str(row[0])))
            table.add_row(*(Text(cell(value, name)) for value, name in zip(row, names, strict=False)))
        if table.row_count:
            parts += [Text(printable(title), style="bold"), table]
    return Group(*parts)


def cell(value: object, name: str = "") -> str:
    """A value for people to read. `name` is its column or key: only amounts get thousands separators."""
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case int():
            return str(value) if _IDENTIFIER.search(name) else f"{value:,}"
        case float():
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        case dict():
            return ", ".join(f"{cell(key)} {cell(item, str(key))}" for key, item in value.items()) or "-"
        case list():
            return "; ".join(cell(item, name) for item in value) or "-"
    return printable(str(value))


def printable(text: str) -> str:
    """Text from outside, with nothing in it that a terminal or a log would act on."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"


def format_time(seconds: float) -> str:
    """In a form that commands read back."""
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


def ago(moment: float | None) -> str:
    if moment is None:
        return "never"
    seconds = max(0.0, time.time() - moment)
    for unit, length in ("d", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit} ago"
    return f"{seconds:.0f} s ago"


def _watch(sections: Callable[[], Iterable[Section]]) -> None:
    from rich.live import Live

    with Live(auto_refresh=False) as screen:
        while True:
            try:
                screen.update(render(sections()), refresh=True)
            except StateError as error:
                screen.update(render([Section("Waiting", [[error]])]), refresh=True)
            time.sleep(1)
