"""Retrying: how long to pause after a failure, and logging each failure once."""

from collections.abc import Callable


class Backoff:
    """The pause doubles from `first` to `longest` seconds. `log` is not called for a repeated error."""

    def __init__(self, first: float, longest: float, log: Callable[[str], None]) -> None:
        self._first, self._longest, self._log = first, longest, log
        self.pause = 0.0
        self.error: str | None = None

    def fail(self, error: Exception) -> None:
        if str(error) != self.error:
            self._log(str(error))
        self.error, self.pause = str(error), min(2 * self.pause or self._first, self._longest)

    def reset(self) -> None:
        self.error, self.pause = None, 0.0
