"""What one check found."""

from typing import Literal, NamedTuple

from fl5g_shared.process.display import printable


class Finding(NamedTuple):
    result: Literal["ok", "warn", "fail"]
    check: str
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        line = f"{self.result.upper():<5}{self.check:<14}{printable(self.detail)}"
        return f"{line}\n{'fix: ':>19}{printable(self.fix)}" if self.fix else line


def ok(check: str, detail: str) -> Finding:
    return Finding("ok", check, detail)


def warn(check: str, detail: object, fix: str) -> Finding:
    return Finding("warn", check, str(detail), fix)


def fail(check: str, detail: object, fix: str) -> Finding:
    return Finding("fail", check, str(detail), fix)
