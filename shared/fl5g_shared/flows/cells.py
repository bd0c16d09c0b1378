"""Numbers, ports and times from cells of text, in the spellings of ra, pandas and spreadsheets.

Each reader returns the column's values, NaN where there is none, and a cause for each row that it could not
read. Python code sees only the distinct values that Arrow could not convert.
"""

import re
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

BLANKS = ("", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None")

_LONGEST_CELL = 100
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_GROUPED = r"^[1-9]\d{0,2}[.,]\d{3}$"
_CLOCK = r"^(?P<date>.*?)(?:(?P<h>\d\d?):)?(?P<m>\d\d?):(?P<s>\d\d(?:\.\d+)?)(?P<zone>.*)$"
_ISO = re.compile(
    r"(?P<date>\d{4}[-/]\d\d[-/]\d\d[ T])?(?P<clock>\d\d:\d\d:\d\d)"
    r"(?P<fraction>\.\d+)?(?P<zone>Z|[-+][\d:]+)?"
)
_LAST_TIME = 2e11  # before Python's calendar ends
_DATES = (
    *("%Y %m %d", "%Y%m%d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y"),
    *("%d %m %y", "%m %d %y", "%d %b %y"),
)


class RowError(NamedTuple):
    """Why a row cannot be used. A `format_error` comes from how the whole file was printed."""

    cause: str
    format_error: bool = False


class Cells(NamedTuple):
    values: NDArray[np.float64]
    errors: dict[int, RowError]


def numbers(text: pa.StringArray) -> Cells:
    return _convert(text, _no_number)


def ports(text: pa.StringArray) -> Cells:
    with suppress(pa.ArrowInvalid):
        return Cells(_floats(text.cast(pa.int64())), {})  # this cast also reads ICMP's hexadecimal
    return _convert(text, _port)


def times(text: pa.StringArray) -> Cells:
    """Seconds since 1970, or since midnight where there is no date. A time without a zone is local."""
    with suppress(pa.ArrowInvalid):
        return Cells(_iso_times(text), {})
    if not pc.any(pc.match_substring(text, ":")).as_py():
        return numbers(text)
    parts = pc.extract_regex(text, _CLOCK)
    is_clock = parts.is_valid().to_numpy(zero_copy_only=False)
    values, errors = numbers(pc.if_else(parts.is_valid(), None, text))
    date, hours, minutes, seconds, zone = parts.flatten()
    hour, minute, second = (numbers(part).values for part in (hours, minutes, seconds))
    dated = pc.fill_null(pc.not_equal(date, ""), False).to_numpy(zero_copy_only=False)
    clock = np.nan_to_num(hour) * 3600 + minute * 60 + second
    clock[dated & np.isnan(hour)] *= 60  # beside a date, 09:46 is hours and minutes
    clock = np.where(_matches(zone, r"(?i)^\s*[ap]m"), clock % 43200, clock)
    clock += 43200 * _matches(zone, r"(?i)^\s*pm")
    days = pc.binary_join_element_wise(date, pc.replace_substring_regex(zone, r"(?i)^\s*[ap]m", ""), "|")
    midnight = Cells(np.zeros(len(text)), errors)
    _parse_distinct(days, np.flatnonzero(is_clock), _midnight, midnight)
    clock += midnight.values
    local = dated & _matches(zone, r"(?i)^\s*([ap]m)?\s*$")
    clock[local] = _from_local(clock[local])
    return Cells(np.where(is_clock, clock, values), errors)


def _iso_times(text: pa.StringArray) -> NDArray[np.float64]:
    """By Arrow's own parser, if every cell is a time of day, or every one a date with the year first."""
    form = _ISO.fullmatch((text[0].as_py() or "") if len(text) else "")
    if not form or pc.min(pc.binary_length(text)).as_py() < form.end("clock"):
        raise pa.ArrowInvalid("not ISO 8601")
    if not form["date"]:
        text = pc.binary_replace_slice(text, 0, 0, "1970-01-01 ")
    elif "/" in form["date"]:
        text = pc.replace_substring(text, "/", "-")
    if len(form["fraction"] or "") > len(".123456"):
        text = pc.replace_substring_regex(text, r"(\.\d{6})\d+", r"\1")
    seconds = _floats(text.cast(pa.timestamp("us", "UTC" if form["zone"] else None)).cast(pa.int64())) / 1e6
    return _from_local(seconds) if form["date"] and not form["zone"] else seconds


def _from_local(seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    """From a local clock's reading to seconds since 1970. Zones change only at a quarter of an hour."""
    quarters = pa.array(np.floor(np.nan_to_num(seconds).clip(0, _LAST_TIME) / 900) * 900).dictionary_encode()
    offsets = [
        (datetime(1970, 1, 1) + timedelta(seconds=start)).timestamp() - start
        for start in quarters.dictionary.to_pylist()
    ]
    shifted: NDArray[np.float64] = seconds + np.array(offsets).take(quarters.indices.to_numpy())
    return shifted


def with_decimal_points(text: pa.StringArray, *, whole: bool) -> pa.StringArray:
    """Undo a spreadsheet's decimal commas. Among whole numbers 1,234 is ambiguous, so it stays unreadable."""
    pointed = pc.replace_substring(text, ",", ".")
    if not whole:
        return pointed
    return pc.if_else(pc.match_substring_regex(text, _GROUPED), pc.replace_substring(text, ".", ","), pointed)


def _convert(text: pa.StringArray, parse: Callable[[str], float | RowError]) -> Cells:
    with suppress(pa.ArrowInvalid):
        return Cells(_floats(text.cast(pa.float64())), {})
    # Only the cells with more in them than digits and points are worth a closer look.
    plain = pc.and_(pc.equal(pc.ascii_trim(text, "0123456789."), ""), pc.greater_equal(text, "0"))
    try:
        values = _floats(pc.if_else(plain, text, None).cast(pa.float64()))
    except pa.ArrowInvalid:
        plain = pc.match_substring_regex(text, _NUMBER)
        values = _floats(pc.if_else(plain, text, None).cast(pa.float64()))
    cells = Cells(values, {})
    _parse_distinct(text, pc.indices_nonzero(pc.invert(plain)).to_numpy(), parse, cells)
    return cells


def _parse_distinct(
    text: pa.StringArray, rows: NDArray[np.intp], parse: Callable[[str], float | RowError], into: Cells
) -> None:
    distinct = text.take(rows).dictionary_encode()
    results = [parse(_tidy(value)) for value in distinct.dictionary.to_pylist()]
    which = distinct.indices.to_numpy()
    failed = np.array([isinstance(result, RowError) for result in results], np.bool_)[which]
    into.values[rows] = np.array([np.nan if isinstance(one, RowError) else one for one in results])[which]
    for row, index in zip(rows[failed].tolist(), which[failed].tolist(), strict=True):
        if isinstance(result := results[index], RowError):
            into.errors[row] = result


def _tidy(value: str) -> str:
    """A long cell is cut and marked so that it cannot be read, as matching it could take minutes."""
    value = value.strip()
    return normalize("NFKC", value).strip() if len(value) <= _LONGEST_CELL else f"{value[:_LONGEST_CELL]}?|?"


def _no_number(value: str) -> float | RowError:
    if value in BLANKS:
        return np.nan
    if re.match(_NUMBER, value, re.ASCII):
        return float(value)
    if re.fullmatch(r"[\d.]+[KMGT]", value):
        return RowError(f"{value[:40]!r} is rounded to a K/M suffix, as by ra -H", format_error=True)
    if re.fullmatch(r"\d{1,3}([.,' ]\d{3})+([.,]\d+)?", value):
        return RowError(
            f"{value[:40]!r} may have thousands separators, as from a spreadsheet", format_error=True
        )
    return RowError(f"{value[:40]!r} is not a number")


def _port(value: str) -> float:
    """A port that cannot be read is blank: the flow can still be classified."""
    with suppress(ValueError, OverflowError):
        return float(int(value, 16) if value.lower().startswith("0x") else value)
    with suppress(OSError, ValueError):
        return socket.getservbyname(value.lower())
    return np.nan


def _midnight(date_and_zone: str) -> float | RowError:
    date, _, zone = (part.strip() for part in date_and_zone.partition("|"))
    if not date:
        return 0.0
    days = set()
    for form in _DATES:
        with suppress(ValueError):
            days.add(datetime.strptime(re.sub(r"[-/., ]+", " ", date.removesuffix("T")), form))
    if len(days) > 1:
        return RowError(
            f"the date {date[:40]!r} could be day first or month first; write it year first", True
        )
    with suppress(ValueError, KeyError, OverflowError):
        day = days.pop()
        if zone:
            return day.replace(
                tzinfo=datetime.strptime(re.sub("UTC|GMT", "Z", zone), "%z").tzinfo
            ).timestamp()
        return day.replace(tzinfo=UTC).timestamp()  # for `_from_local`
    return RowError(
        f"{date[:40]!r} with zone {zone[:10]!r} is not a date that can be read", format_error=True
    )


def _matches(text: pa.StringArray, pattern: str) -> NDArray[np.bool_]:
    matches: NDArray[np.bool_] = (
        pc.match_substring_regex(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)
    )
    return matches


def _floats(column: pa.Array) -> NDArray[np.float64]:
    return np.array(column.to_numpy(zero_copy_only=False), np.float64)
