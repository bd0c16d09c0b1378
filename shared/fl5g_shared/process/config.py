"""Validated TOML configuration, and the spelling of durations."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from fl5g_shared.errors import ConfigError
from fl5g_shared.process.display import printable

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Base of every configuration table. Check relations between keys in `__post_init__`."""


class Duration(float):
    """Seconds, written as a number or as `500ms`, `30s`, `15m`, `2h` or `7d`."""

    @classmethod
    def parse(cls, written: object) -> Self:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", str(written).strip().lower())
        if not match or match[2] not in _SECONDS:
            raise ValueError(f"{written!r} is not a duration such as 30s, 15m, 2h or 7d")
        return cls(float(match[1]) * _SECONDS[match[2]])


S = TypeVar("S", bound=Settings)


def load(kind: type[S], path: Path | None, flags: Mapping[str, object] | None = None) -> S:
    """Read a TOML file, if there is one, and lay over it each flag that is not None.

    A flag's name is its key, dotted where that is in a table: `learning.strategy`.
    """
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path else {}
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
