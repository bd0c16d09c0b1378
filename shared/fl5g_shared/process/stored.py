"""Small JSON files that carry a format number."""

from pathlib import Path
from typing import ClassVar, Self

import msgspec

from fl5g_shared.errors import StateError
from fl5g_shared.process.state import write_atomically


class _Header(msgspec.Struct):
    format: int


class Stored(msgspec.Struct):
    """Subclasses say what they are in WHAT, and raise FORMAT when an older release would misread them."""

    FORMAT: ClassVar[int] = 1
    MAX_BYTES: ClassVar[int] = 2**20
    WHAT: ClassVar[str]

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            text = file.read(cls.MAX_BYTES)
        try:
            if msgspec.json.decode(text, type=_Header).format > cls.FORMAT:
                raise StateError(f"{path} was made by a newer release of fl5g; upgrade this one")
            return msgspec.json.decode(text, type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise StateError(f"{path} is not {cls.WHAT}: {error}") from error

    def encode(self) -> bytes:
        text = msgspec.json.encode({"format": self.FORMAT, **msgspec.to_builtins(self)})
        return msgspec.json.format(text) + b"\n"

    def write(self, path: Path) -> None:
        write_atomically(path, self.encode())
