"""A study's tables and figures, and the self-contained HTML report that holds them."""

import base64
import io
import math
from itertools import cycle
from pathlib import Path

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fl5g_lab.study.design import ALONE, CENTRAL, title
from fl5g_lab.study.runner import Results
from fl5g_shared.cli.display import Section
from fl5g_shared.files import write_atomically

MAX_STATIONS_SHOWN = 8
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c6d31")  # colour-blind safe
MARKERS = "osD^vPX*"
MATRICES_IN_A_ROW = 3

# Makris et al., each strategy's best round: accuracy and F1 in percent at each station and on average.
PAPER_TABLE = {
    "fedavg": ((99.45, 99.45), (95.64, 95.55), (97.89, 97.85)),
    "fedprox": ((82.22, 79.01), (97.18, 96.33), (88.35, 86.11)),
    "fedadam": ((76.05, 73.47), (75.12, 72.97), (75.67, 73.27)),
    "fedadagrad": ((78.35, 73.22), (77.87, 74.76), (78.15, 73.85)),
    "fedyogi": ((79.18, 74.00), (75.49, 71.01), (77.67, 72.77)),
}


def write_report(results: Results, out: Path) -> Path:
    (out / "figures").mkdir(exist_ok=True)
    images = {}
    for name, profile in results["profiles"].items():
        drawn = {"rounds": per_round(profile), "confusion": confusion(profile, results["classes"])}
        for kind, svg in drawn.items():
            write_atomically(out / "figures" / f"{name}-{kind}.svg", svg)
            images[name, kind] = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    loader = jinja2.PackageLoader("fl5g_lab.study", ".")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    tables = {table.__name__: table for table in (side_by_side, overview, by_station, recall, cost)}
    page = pages.get_template("report.html.jinja").render(results=results, tables=tables, images=images)
    write_atomically(out / "report.html", page.encode())
    return out / "report.html"


def percent(figures: Results, name: str) -> str:
    mean, spread = figures[name], figures.get(f"{name}_sd")
    if mean is None:
        return "-"
    return f"{100 * mean:.2f}" + ("" if spread is None else f" ± {100 * spread:.2f}")


def side_by_side(results: Results) -> Section:
    profiles = results["profiles"]
    methods = {profile: _methods(profiles[profile]) for profile in profiles}
    rows = []
    for name in methods[results["profile"]]:
        cells = [
            percent(among[name], figure) if name in among else "-"
            for among in methods.values()
            for figure in ("accuracy", "f1")
        ]
        rows.append([title(name), *cells, *_published(name)[-2:]])
    columns = [
        f"{profile} {figure}" for profile in (*profiles, "Makris et al.") for figure in ("accuracy", "F1")
    ]
    return Section("The profiles side by side", rows, ["", *columns])


def overview(results: Results, profile: str) -> Section:
    figures = {
        "accuracy": "Accuracy",
        "f1": "Macro F1",
        "balanced_accuracy": "Balanced accuracy",
        "false_alarm_rate": "False alarms",
        "unseen_accuracy": "Unseen rows",
        "last_round_accuracy": "Last round",
    }
    rows = [
        [
            title(name),
            *(percent(one, figure) for figure in figures),
            ", ".join(map(str, one["chosen_rounds"])),
        ]
        for name, one in _methods(results["profiles"][profile]).items()
    ]
    scored_on = results["test_file"]["name"] if results["test_file"] else "the stations' test rows"
    return Section(f"{profile}: percent, on {scored_on}", rows, ["", *figures.values(), "Chosen round"])


def by_station(profile: Results) -> Section:
    """Each method on each station's test rows. The paper's figures go beside a fleet of two."""
    stations = len(profile["training_rows"])
    places = [*(f"Station {n + 1}" for n in range(min(stations, MAX_STATIONS_SHOWN))), "Average"]
    rows = []
    for name, one in _methods(profile).items():
        scored = [*one["stations"][:MAX_STATIONS_SHOWN], one["all_stations"]]
        rows.append(
            [title(name), *(percent(part, figure) for part in scored for figure in ("accuracy", "f1"))]
        )
        if stations == 2 and name in PAPER_TABLE:
            rows.append(["in Makris et al.", *_published(name)])
    columns = [f"{place} {figure}" for place in places for figure in ("accuracy", "F1")]
    return Section("Each station's test rows", rows, ["", *columns])


def recall(results: Results, profile: Results) -> Section:
    rows = [
        [title(name), *(percent({label: one["recall"].get(label)}, label) for label in results["classes"])]
        for name, one in _methods(profile).items()
    ]
    return Section("Recall by class", rows, ["", *results["classes"]])


def cost(profile: Results) -> Section:
    rows = [
        [title(name), f"{one['bytes_per_round']:,}", f"{one['seconds_per_round']:.2f}", one["refused_rounds"]]
        for name, one in profile["strategies"].items()
    ]
    columns = ["", "Bytes, both ways", "Seconds, stations in turn", "Refused rounds, all seeds"]
    return Section("Cost of a round", rows, columns)


def _methods(profile: Results) -> Results:
    hidden = {f"{ALONE}{n + 1}" for n in range(MAX_STATIONS_SHOWN, len(profile["training_rows"]))}
    return {
        name: one
        for name, one in (profile["strategies"] | profile["baselines"]).items()
        if name not in hidden
    }


def _published(name: str) -> list[str]:
    return (
        [f"{value:.2f}" for pair in PAPER_TABLE[name] for value in pair] if name in PAPER_TABLE else ["-"] * 6
    )


def per_round(profile: Results) -> bytes:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, (name, label) in zip(panels, {"accuracy": "Accuracy", "f1": "Macro F1"}.items(), strict=True):
        for (strategy, one), colour, marker in zip(
            profile["strategies"].items(), cycle(COLOURS), cycle(MARKERS), strict=False
        ):
            rounds = np.arange(1, len(one["per_round"]) + 1)
            mean = 100 * np.array([scored[name] for scored in one["per_round"]])
            spread = 100 * np.array([scored[f"{name}_sd"] or 0 for scored in one["per_round"]])
            axes.plot(rounds, mean, color=colour, marker=marker, markersize=4, label=title(strategy))
            axes.fill_between(
                rounds, mean - spread, np.minimum(mean + spread, 100), color=colour, alpha=0.12, lw=0
            )
        if central := profile["baselines"].get(CENTRAL):
            axes.axhline(100 * central[name], color="#555", linestyle="--", linewidth=1, label=title(CENTRAL))
        axes.set(xlabel="Round", ylabel=f"{label} (%)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=8, frameon=False)
    return _svg(figure)


def confusion(profile: Results, classes: list[str]) -> bytes:
    """Counts over all seeds, shaded by their share of the row."""
    shown = profile["strategies"] | {
        name: one for name, one in profile["baselines"].items() if name == CENTRAL
    }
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
