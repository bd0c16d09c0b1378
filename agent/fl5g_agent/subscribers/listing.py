"""The operator's CSV of subscribers. Its errors name a line, and never quote it."""

import csv
import io
import re
import sys
from ipaddress import ip_address, ip_interface
from pathlib import Path
from typing import NamedTuple

from fl5g_agent.subscribers.sessions import Key, address_key
from fl5g_shared.errors import ConfigError
from fl5g_shared.files import read_limited
from fl5g_shared.flows.header import delimiter_of
from fl5g_shared.sessions.events import MAX_NAME

MAX_BYTES, MAX_LINES = 64 << 20, 500_000
_COLUMNS = {
    **dict.fromkeys(("subscriber", "imsi", "supi"), "subscriber"),
    **dict.fromkeys(("address", "ip", "ipaddress", "ueip", "ueaddress"), "address"),
    **dict.fromkeys(("dnn", "apn"), "dnn"),
    "teid": "teid",
    "upf": "upf",
}


class Entry(NamedTuple):
    subscriber: str
    dnn: str
    teid: int | None = None


NOBODY = Entry("", "")
Listing = dict[Key, Entry]  # a TEID that is listed without its UPF has "" for the address


def read_listing(path: Path) -> Listing:
    """An address or TEID that is listed for two subscribers stands for NOBODY."""
    content = read_limited(path, MAX_BYTES)
    if len(content) > MAX_BYTES or max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise ConfigError(f"{path}: it is over the limit of {MAX_BYTES >> 20} MiB or {MAX_LINES:,} lines")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: it is not UTF-8 text; save it as CSV UTF-8") from None
    delimiter = delimiter_of(re.split(r"[\r\n]", text.lstrip(), maxsplit=1)[0])
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
    listing: Listing = {}
    try:
        names = _names(next(rows, []))
        for row in rows:
            if any(row[len(names) :]):
                raise ValueError("it has more cells than the header")
            _add(listing, dict(zip(names, row, strict=False)))
    except (ValueError, csv.Error) as error:
        raise ConfigError(f"{path}, line {max(reader.line_num, 1)}: {error}") from None
    return listing


def _names(header: list[str]) -> list[str]:
    names = [_COLUMNS.get(re.sub(r"[\s_-]", "", name).lower(), "") for name in header]
    if "subscriber" not in names or not {"address", "teid"} & set(names):
        raise ValueError("the header must name the columns subscriber, and address or teid")
    if twice := [name for name in _COLUMNS if names.count(name) > 1]:
        raise ValueError(f"more than one column gives the {twice[0]}; keep one")
    return names


def _add(listing: Listing, row: dict[str, str]) -> None:
    subscriber, dnn = re.sub(r"(?i)^imsi-", "", row.get("subscriber", "")), row.get("dnn", "")
    if re.fullmatch(r"\d[.,]\d+[Ee]\+?\d+", subscriber):
        raise ValueError("a spreadsheet has rounded the subscriber's number; format that column as text")
    if max(len(subscriber), len(dnn)) > MAX_NAME or not (subscriber + dnn).isprintable():
        raise ValueError(f"a subscriber or DNN must be one line of at most {MAX_NAME} characters")
    entry = Entry(subscriber, sys.intern(dnn), _teid(row["teid"]) if row.get("teid") else None)
    keys = [address_key(_address(row["address"]))] if row.get("address") else []
    if entry.teid is not None:
        keys.append((_address(row["upf"]) if row.get("upf") else "", entry.teid))
    for key in keys:
        if listing.setdefault(key, entry).subscriber != subscriber:
            listing[key] = NOBODY


def _teid(text: str) -> int:
    if re.fullmatch(r"0[xX][0-9a-fA-F]{1,8}|0|[1-9][0-9]{0,9}", text) and int(text, 0) < 2**32:
        return int(text, 0)
    raise ValueError("write a TEID as 0x0000002a, or in decimal without leading zeros")


def _address(text: str) -> str:
    try:
        if "/" not in text:
            return str(ip_address(text))
        if (found := ip_interface(text)).network.prefixlen >= (32 if found.version == 4 else 64):
            return str(found.ip)
    except ValueError:
        pass  # its message would quote the cell
    raise ValueError("an address must be one of IPv4 or IPv6, or an IPv6 /64")
