"""One HTML file that needs nothing else, and its figures as files beside it."""

import base64
from pathlib import Path

import jinja2

from fl5g_lab.study import figures, tables
from fl5g_lab.study.results import Results
from fl5g_shared.process.state import write_atomically


def write_report(results: Results, out: Path) -> Path:
    (out / "figures").mkdir(exist_ok=True)
    images = {}
    for name, track in results["profiles"].items():
        drawn = {
            "rounds": figures.per_round(track),
            "confusion": figures.confusion(track, results["classes"]),
        }
        for kind, svg in drawn.items():
            write_atomically(out / "figures" / f"{name}-{kind}.svg", svg)
            images[name, kind] = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    loader = jinja2.PackageLoader("fl5g_lab.study", ".")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    page = pages.get_template("report.html.jinja").render(results=results, tables=tables, images=images)
    write_atomically(out / "report.html", page.encode())
    return out / "report.html"
