"""Times as operators type and read them. A time without a zone is in the host's."""

import re
from datetime import date, datetime, timedelta

from fl5g_shared.cli.config import Duration
from fl5g_shared.cli.display import format_time
from fl5g_shared.errors import ConfigError

FORMS = "now, 2h ago, 14:30, yesterday 14:30, 2027-01-31, 2027-01-31 14:30+01:00, or seconds since 1970"
EARLIEST, LATEST = -86400, 1e10

_RELATIVE = re.compile(r"-?(?P<duration>[\d.]+ *[a-z]+?) *(ago)?", re.IGNORECASE)
_CALENDAR = re.compile(
    r"(?P<day>\d{4}-\d\d-\d\d|today|yesterday)?[ t]*"
    r"(?:(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?) *(?P<zone>z|utc|[+-]\d\d(?::?\d\d)?)?)?"
)


def parse_time(written: str, now: float, end: bool = False, after: float | None = None) -> float:
    """Seconds since 1970. A day alone means its start, or with `end` its end.

    A time of day alone is today's, or that on the day of `after`.
    """
    try:
        seconds = _seconds(written.strip(), now, end, after)
        if not EARLIEST <= seconds <= LATEST:
            raise ValueError("it is before 1970, or centuries ahead")
    except (ValueError, OverflowError) as error:
        raise ConfigError(f"cannot use {written!r} as a time: {error}") from error
    return seconds


def parse_range(first: str, last: str, now: float) -> tuple[float, float]:
    """An end without a day takes the start's, unless the start is counted back from now."""
    start = parse_time(first, now)
    end = parse_time(last, now, end=True, after=None if _RELATIVE.fullmatch(first.strip()) else start)
    if start > end:
        raise ConfigError(f"the range from {format_time(start)} to {format_time(end)} ends before it starts")
    return start, end


def _seconds(text: str, now: float, end: bool, after: float | None) -> float:
    if text.lower() == "now":
        return now
    if re.fullmatch(r"\d{9,10}(\.\d+)?", text):
        return float(text)
    if relative := _RELATIVE.fullmatch(text):
        return now - Duration.parse(relative["duration"])
    if (parts := _CALENDAR.fullmatch(text.lower())) and (parts["day"] or parts["hour"]):
        return _on_calendar(parts, now, end, after)
    raise ValueError(f"write one such as {FORMS}")


def _on_calendar(parts: re.Match[str], now: float, end: bool, after: float | None) -> float:
    zone = (parts["zone"] or "").replace("utc", "z").upper()
    clock = datetime.fromisoformat(
        f"2000-01-01T{parts['hour'] or 0:0>2}{parts['rest'] or ':00'}{zone}"
    ).timetz()
    today = datetime.fromtimestamp(now, clock.tzinfo).date()
    named = {None: today, "today": today, "yesterday": today - timedelta(days=1)}
    day = named.get(parts["day"]) or date.fromisoformat(parts["day"])
    if not parts["day"] and after is not None:
        day = datetime.fromtimestamp(after, clock.tzinfo).date()
        if day == named["yesterday"] and datetime.combine(day, clock).timestamp() < after:
            day = today  # last night, across midnight
    if not parts["hour"]:
        return datetime.combine(day + timedelta(days=end), clock).timestamp()
    moment = datetime.combine(day, clock)
    if moment.timestamp() != moment.replace(fold=1).timestamp():
        raise ValueError("the clocks changed then, so it came twice or never; add an offset such as +01:00")
    if not parts["day"] and day == today and moment.timestamp() > now:
        raise ValueError("it has not yet come today; add its day")
    return moment.timestamp()
