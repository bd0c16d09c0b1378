"""What a page or a change is given, and what it may give back. They run on worker threads, and may block."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from starlette.exceptions import HTTPException

from fl5g_coordinator import audit
from fl5g_coordinator.console.tokens import Token
from fl5g_coordinator.coordinator import Coordinator
from fl5g_shared.errors import ConfigError

T = TypeVar("T", bound="Fields")
Values = dict[str, Any]


class Fields(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Base of what a query string, a form or a JSON body may hold."""


@dataclass(frozen=True)
class Visit:
    coordinator: Coordinator
    caller: Token
    path: Mapping[str, str]  # the route's parameters
    given: Mapping[str, object]  # the query string of a read, or the body of a change
    now: float

    @property
    def state_dir(self) -> Path:
        return self.coordinator.state_dir

    def fields(self, kind: type[T]) -> T:
        """A field that is left empty has its default."""
        known = {field.encode_name for field in msgspec.structs.fields(kind)}
        given = {name: value for name, value in self.given.items() if value != "" or name not in known}
        try:
            return msgspec.convert(given, kind, strict=False)
        except msgspec.ValidationError as error:
            raise ConfigError(str(error).replace("`$.", "`")) from error

    def record(self, action: str, detail: str = "") -> None:
        audit.record(self.state_dir, self.caller.name, action, detail)


class Page(NamedTuple):
    path: str
    template: str
    read: Callable[[Visit], Values]


class Read(NamedTuple):
    """Served as JSON, under /api."""

    path: str
    read: Callable[[Visit], object]


class Change(NamedTuple):
    """Posted as a form, which leads to the page `then`, or as JSON under /api.

    In `then`, a name in braces stands for that parameter of the route, or that field of the form.
    """

    path: str
    make: Callable[[Visit], object]
    then: str


def not_found(message: str) -> HTTPException:
    return HTTPException(HTTPStatus.NOT_FOUND, message)
