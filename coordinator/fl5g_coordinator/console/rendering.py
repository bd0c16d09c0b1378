"""Templates, and how values are written in them."""

import time
from collections.abc import Mapping
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from fl5g_shared.cli import display
from fl5g_shared.rules.attacks import KINDS


def render(template: str, values: Mapping[str, object]) -> str:
    return _TEMPLATES.get_template(f"{template}.html").render(values)


def _as_text(value: object) -> object:
    """Every value is escaped. Control and bidirectional characters are also spelt out."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return display.printable(value)
    return "-" if value is None else value


def _lines(text: str) -> Markup:
    return Markup("\n").join(display.printable(line.expandtabs(4)) for line in text.split("\n"))


def _amount(value: float, unit: str = "") -> str:
    """Three figures and an SI prefix."""
    prefixes = iter("kMGTPE")
    prefix = ""
    while value >= 999.5 and prefix != "E":
        value, prefix = value / 1000, next(prefixes)
    figures = f"{value:.3g}" if value >= 1 else f"{round(value, 2):g}"
    return f"{figures} {prefix}{unit}" if unit else f"{figures}{prefix}"


def _span(seconds: float) -> str:
    for unit, length in ("d", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _utc(moment: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(form, time.gmtime(moment))


def _link(path: str, query: Mapping[str, object], **changes: object) -> str:
    kept = {name: value for name, value in {**query, **changes}.items() if value not in ("", None)}
    return f"{path}?{urlencode(kept)}" if kept else path


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fl5g_coordinator.console"),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"link": _link, "KINDS": KINDS}
_TEMPLATES.filters |= {
    "ago": display.ago,
    "amount": _amount,
    "lines": _lines,
    "number": "{:,}".format,
    "percent": display.percent,
    "plural": lambda count, noun: f"{count:,} {noun}{'s' * (count != 1)}",
    "span": _span,
    "utc": _utc,
}
