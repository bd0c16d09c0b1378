"""A manifest: a CSV file that lists captures, and the attack in each or that there is none."""

import csv
import io
import ipaddress
from pathlib import Path
from typing import NamedTuple

from fl5g_shared.cli.display import printable
from fl5g_shared.errors import InputError
from fl5g_shared.flows.header import delimiter_of
from fl5g_shared.rules import attacks

ATTACK_ROLES, ORDINARY_ROLES = ("attack", "faint"), ("ordinary", "session")
KINDS = (*attacks.KINDS, "any")
COLUMNS = ("file", "role", "kind", "victim", "source", "family", "licence")
NEEDED = {"file", "role"}
MAX_HEADER, MAX_CHARACTERS, MAX_TITLE_LINES = 1 << 16, 16 << 20, 50

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class Entry(NamedTuple):
    file: str  # as written
    path: Path
    role: str
    kind: str = ""
    victims: tuple[Network, ...] = ()
    sources: tuple[Network, ...] = ()
    family: str = ""
    licence: str = ""


def is_manifest(path: Path) -> bool:
    """Whether it starts with a manifest's header. A pipe is never one, as it can be read only once."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return _header_line(file.read(MAX_HEADER).split("\n")) is not None


def _header_line(lines: list[str]) -> int | None:
    for number, line in enumerate(lines[:MAX_TITLE_LINES]):
        if {name.strip('" ') for name in line.lower().split(delimiter_of(line))} >= NEEDED:
            return number
    return None


def read_manifest(path: Path) -> list[Entry]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} is over {MAX_CHARACTERS >> 20} MB, which is the limit for a manifest")
    lines = text.split("\n")
    header = _header_line(lines) or 0
    text, delimiter = "\n" * header + "\n".join(lines[header:]), delimiter_of(lines[header])
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
    try:
        names = _names(next(rows, []))
        return [_entry(names, row, path.parent) for row in rows]
    except (ValueError, csv.Error) as error:
        raise InputError(printable(f"{path}, line {max(reader.line_num, 1)}: {error}")) from error


def network(text: str) -> Network:
    """An address or a subnet. An IPv4 address is the same when mapped into IPv6."""
    found = ipaddress.ip_network(text, strict=False)
    if isinstance(found, ipaddress.IPv6Network) and (mapped := found.network_address.ipv4_mapped):
        return ipaddress.ip_network((mapped, found.prefixlen - 96))
    return found


def _names(header: list[str]) -> list[str]:
    names = [name.lower() for name in header]
    if NEEDED - set(names):
        raise ValueError("a manifest is UTF-8 text whose header names the columns file and role")
    if twice := [name for name in COLUMNS if names.count(name) > 1]:
        raise ValueError(f"more than one column is named {twice[0]}")
    return names


def _entry(names: list[str], row: list[str], folder: Path) -> Entry:
    if any(row[len(names) :]):
        raise ValueError("it has more cells than the header; separate addresses with spaces")
    cells = dict(zip(names, row, strict=False))
    file, role, kind, victim, source, family, licence = (cells.get(name, "") for name in COLUMNS)
    role, kind = role.lower(), kind.lower()
    if not file or not role:
        raise ValueError("it needs a file and a role")
    if role not in ATTACK_ROLES:
        return Entry(file, folder / file, role, family=family, licence=licence)
    if kind not in KINDS:
        raise ValueError(f"the kind of an attack is one of {', '.join(KINDS)}, not {kind!r}")
    victims, sources = (
        tuple(map(network, cell.replace(",", " ").replace(";", " ").split())) for cell in (victim, source)
    )
    return Entry(file, folder / file, role, kind, victims, sources, family, licence)
