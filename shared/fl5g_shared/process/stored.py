"""Small JSON files that carry a format number."""

from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec

from fl5g_shared.errors import StateError
from fl5g_shared.formats import Format
from fl5g_shared.process.state import write_atomically


class Stored(msgspec.Struct):
    """Subclasses say what they are in WHAT. An older file is migrated in memory, until it is next written."""

    FORMAT: ClassVar[Format[dict[str, Any]]] = Format()
    MAX_BYTES: ClassVar[int] = 2**20
    WHAT: ClassVar[str]

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            text = file.read(cls.MAX_BYTES)
        try:
            values = msgspec.json.decode(text, type=dict[str, Any])
            if "format" not in values:
                raise ValueError("it has no `format`")
            return msgspec.convert(cls.FORMAT.upgrade(values, values["format"], path), cls)
        except (ValueError, RecursionError) as error:
            raise StateError(f"{path} is not {cls.WHAT}: {error}") from error

    def encode(self) -> bytes:
        text = msgspec.json.encode({"format": self.FORMAT.version, **msgspec.to_builtins(self)})
        return msgspec.json.format(text) + b"\n"

    def write(self, path: Path) -> None:
        write_atomically(path, self.encode())
