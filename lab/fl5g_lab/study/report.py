"""One HTML file that needs nothing else, and its figures as files beside it."""

import base64
import io
import math
from pathlib import Path

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fl5g_lab.study import tables
from fl5g_lab.study.design import CENTRAL, title
from fl5g_lab.study.runner import Results
from fl5g_shared.files import write_atomically


def write_report(results: Results, out: Path) -> Path:
    (out / "figures").mkdir(exist_ok=True)
    images = {}
    for name, track in results["profiles"].items():
        drawn = {
            "rounds": per_round(track),
            "confusion": confusion(track, results["classes"]),
        }
        for kind, svg in drawn.items():
            write_atomically(out / "figures" / f"{name}-{kind}.svg", svg)
            images[name, kind] = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    loader = jinja2.PackageLoader("fl5g_lab.study", ".")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    page = pages.get_template("report.html.jinja").render(results=results, tables=tables, images=images)
    write_atomically(out / "report.html", page.encode())
    return out / "report.html"


# MERGED fl5g_lab.study.figures:
# The report's figures, as SVG.


COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c6d31")  # colour-blind safe
MARKERS = "osD^vPX"
MATRICES_IN_A_ROW = 3


def per_round(track: Results) -> bytes:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, (name, label) in zip(panels, {"accuracy": "Accuracy", "f1": "Macro F1"}.items(), strict=True):
        for (strategy, one), colour, marker in zip(
            track["strategies"].items(), COLOURS, MARKERS, strict=False
        ):
            rounds = np.arange(1, len(one["per_round"]) + 1)
            mean = 100 * np.array([scored[name] for scored in one["per_round"]])
            spread = 100 * np.array([scored[f"{name}_sd"] or 0 for scored in one["per_round"]])
            axes.plot(rounds, mean, color=colour, marker=marker, markersize=4, label=title(strategy))
            axes.fill_between(
                rounds, mean - spread, np.minimum(mean + spread, 100), color=colour, alpha=0.12, lw=0
            )
        if central := track["baselines"].get(CENTRAL):
            axes.axhline(100 * central[name], color="#555", linestyle="--", linewidth=1, label=title(CENTRAL))
        axes.set(xlabel="Round", ylabel=f"{label} (%)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=8, frameon=False)
    return _svg(figure)


def confusion(track: Results, classes: list[str]) -> bytes:
    """Counts over all seeds, shaded by their share of the row."""
    shown = track["strategies"] | {name: one for name, one in track["baselines"].items() if name == CENTRAL}
    columns = min(len(shown), MATRICES_IN_A_ROW)
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(1 + 3.6 * columns, 1 + 3.4 * rows), layout="constrained")
    for place, (name, one) in enumerate(shown.items()):
        axes, counts = figure.add_subplot(rows, columns, place + 1), np.array(one["confusion"])
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        axes.pcolormesh(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.4 else "black"
            text = _short(counts[row, column])
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, fontsize=8)
        ticks, blank = np.arange(len(classes)) + 0.5, [""] * len(classes)
        axes.set_xticks(ticks, classes if place + columns >= len(shown) else blank, rotation=90, fontsize=8)
        axes.set_yticks(ticks, blank if place % columns else classes, fontsize=8)
        axes.invert_yaxis()
        axes.set_title(title(name), fontsize=11)
    figure.supxlabel("Verdict")
    figure.supylabel("Label")
    return _svg(figure)


def _short(count: int) -> str:
    return str(count) if count < 10_000 else f"{count / 1000:.0f}k"


def _svg(figure: Figure) -> bytes:
    content = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "fl5g"}):  # so that the same figures give the same file
        figure.savefig(content, format="svg", metadata={"Date": None})
    return content.getvalue()
