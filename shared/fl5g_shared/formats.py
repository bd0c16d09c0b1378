"""The version check of every stored format: a newer one is refused, and an older one is migrated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import msgspec

from fl5g_shared.errors import FormatError, StateError
from fl5g_shared.files import write_atomically

T = TypeVar("T")


@dataclass(frozen=True)
class Format(Generic[T]):
    """`migrations[0]` turns version 1 into version 2, and so on. To change a format, append one.

    A migration takes the content in a form that has no schema, such as a dict, so it outlives renamed fields.
    """

    migrations: Sequence[Callable[[T], T]] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def check(self, found: object, name: object) -> int:
        """Return the version that `name` says it has, if this release can read that."""
        if type(found) is not int or found < 1:
            raise FormatError(f"{name} has the format {ascii(found)[:40]}, which is not a version number")
        if found > self.version:
            raise FormatError(
                f"{name} has format {found}, from a newer release; this one reads up to {self.version}, "
                "so upgrade fl5g"
            )
        return found

    def upgrade(self, content: T, found: object, name: object) -> T:
        """The content in the current version."""
        for migrate in self.migrations[self.check(found, name) - 1 :]:
            content = migrate(content)
        return content


class Stored(msgspec.Struct):
    """A JSON file with a format number. An older one is migrated in memory, until it is next written."""

    FORMAT: ClassVar[Format[dict[str, Any]]] = Format()
    MAX_BYTES: ClassVar[int] = 2**20
    WHAT: ClassVar[str]  # for the message "PATH is not WHAT"

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls.decode(file.read(cls.MAX_BYTES), path)

    @classmethod
    def decode(cls, text: bytes, path: Path) -> Self:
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
