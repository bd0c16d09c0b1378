"""Where alerts go: what every output has in common, and the one for standard output."""

import os
import select
from abc import ABC, abstractmethod

STDOUT, STDERR = 1, 2


class RefusedError(Exception):
    """The destination does not take this alert as it is set up now, though it may take the next."""


class PermanentError(Exception):
    """This kind of output can never carry this alert."""


class BusyError(OSError):
    """The destination has said how long to wait."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class Output(ABC):
    @abstractmethod
    def deliver(self, line: bytes) -> None:
        """Hand over one EVE record, however long that takes. After an OSError it is offered again."""

    def close(self) -> None:  # noqa: B027
        """Let go of any connection. The next delivery makes a new one."""


class DescriptorOutput(Output):
    """Writes to the descriptor, as a thread that is stuck inside `sys.stdout` would hang the exit."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._mid_line = False

    def deliver(self, line: bytes) -> None:
        rest = b"\n" * self._mid_line + line + b"\n"
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
                self._mid_line = bool(rest)
            except BlockingIOError:
                select.select([], [self._descriptor], [])
