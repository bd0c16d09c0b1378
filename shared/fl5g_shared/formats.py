"""The version check of every stored format: a newer one is refused, and an older one is migrated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from fl5g_shared.errors import FormatError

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
