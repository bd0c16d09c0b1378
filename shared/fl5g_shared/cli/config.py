"""Validated TOML configuration, and the syntax of durations and names."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import msgspec

from fl5g_shared.cli.display import printable
from fl5g_shared.errors import ConfigError
from fl5g_shared.files import read_limited

MAX_TOML_BYTES = 2 << 20  # over 10,000 allow rules

_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}
# tomllib's time and memory grow with the square of the number of parts in a dotted key.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){40}""")

S = TypeVar("S", bound="Settings")
Name = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,63}\Z")]  # safe as a file name


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Base of every configuration table. Check relations between keys in `__post_init__`."""


class Duration(float):
    """Seconds, written as a number or as `500ms`, `30s`, `15m`, `2 hours`, `7d` or `1w`."""

    @classmethod
    def parse(cls, written: object) -> Self:
        match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([A-Za-z]*)", str(written).strip())
        if not match or match[2].lower() not in _SECONDS:
            raise ValueError(f"{written!r} is not a duration such as 30s, 15m, 2h, 7d or 1w")
        if match[2] == "M":
            raise ValueError(
                f"{written!r} could be minutes or months; write {match[1]}m, or a number of days"
            )
        return cls(float(match[1]) * _SECONDS[match[2].lower()])


def read_toml(path: Path) -> dict[str, Any]:
    """The tables in a file that a user wrote. Raises ConfigError, naming the file."""
    return parse_toml(read_text(path), path)


def read_text(path: Path) -> str:
    try:
        content = read_limited(path, MAX_TOML_BYTES)
        if len(content) > MAX_TOML_BYTES:
            raise ConfigError(f"{path}: it is over the limit of {MAX_TOML_BYTES >> 20} MiB")
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: it is not UTF-8 text") from error
    except ValueError as error:
        raise ConfigError(f"{path}: {printable(str(error))}") from error


def parse_toml(text: str, name: object) -> dict[str, Any]:
    """Raises ConfigError, which starts with `name`."""
    try:
        if len(text) > MAX_TOML_BYTES:
            raise ValueError(f"it is over the limit of {MAX_TOML_BYTES >> 20} MiB")
        if _DEEP_KEY.search(text):
            raise ValueError("a key is nested too deeply")
        return tomllib.loads(text)
    except RecursionError as error:
        raise ConfigError(f"{name}: a value is nested too deeply") from error
    except ValueError as error:
        raise ConfigError(f"{name}: {printable(str(error))}") from error


def load(kind: type[S], path: Path | None, flags: Mapping[str, object] | None = None) -> S:
    """Read a TOML file, if there is one, and lay over it each flag that is not None.

    A flag's name is its key, dotted where that is in a table: `learning.strategy`.
    """
    values = read_toml(path) if path else {}
    try:
        for dotted, value in (flags or {}).items():
            if value is not None:
                *tables, key = dotted.split(".")
                target = values
                for table in tables:
                    if not isinstance(target := target.setdefault(table, {}), dict):
                        raise ValueError(f"`{table}` must be a table")
                target[key] = value
        return msgspec.convert(values, kind, dec_hook=_decode)
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise ConfigError(f"{path or 'options'}: {printable(str(error).replace('`$.', '`'))}") from error


def _decode(kind: type, value: Any) -> object:
    return Duration.parse(value) if kind is Duration else kind(value)


def checked_name(name: str) -> str:
    """The name that an operator gave to a station or a client."""
    try:
        msgspec.convert(name, Name)
    except msgspec.ValidationError:
        raise ConfigError(
            f"{name!r} is not a name: use up to 64 letters, digits, dots, dashes and underscores"
        ) from None
    return name
