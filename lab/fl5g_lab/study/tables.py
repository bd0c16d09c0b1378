"""The study's tables, for the report and the terminal. Shares are in percent, as in the paper."""

from fl5g_lab.study.datasets import PAPER_TABLE
from fl5g_lab.study.design import ALONE, title
from fl5g_lab.study.runner import Results
from fl5g_shared.cli.display import Section

MAX_STATIONS_SHOWN = 8


def percent(figures: Results, name: str) -> str:
    mean, spread = figures[name], figures.get(f"{name}_sd")
    if mean is None:
        return "-"
    return f"{100 * mean:.2f}" + ("" if spread is None else f" ± {100 * spread:.2f}")


def side_by_side(results: Results) -> Section:
    tracks = results["profiles"]
    contenders = {track: _contenders(tracks[track]) for track in tracks}
    rows = []
    for name in contenders[results["profile"]]:
        cells = [
            percent(among[name], figure) if name in among else "-"
            for among in contenders.values()
            for figure in ("accuracy", "f1")
        ]
        rows.append([title(name), *cells, *_published(name)[-2:]])
    columns = [f"{track} {figure}" for track in (*tracks, "Makris et al.") for figure in ("accuracy", "F1")]
    return Section("The profiles side by side", rows, ["", *columns])


def overview(results: Results, track: str) -> Section:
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
        for name, one in _contenders(results["profiles"][track]).items()
    ]
    scored_on = results["test_file"]["name"] if results["test_file"] else "the stations' test rows"
    return Section(f"{track}: percent, on {scored_on}", rows, ["", *figures.values(), "Chosen round"])


def by_station(track: Results) -> Section:
    """Each contender on each station's test rows. The paper's figures go beside a fleet of two."""
    stations = len(track["training_rows"])
    places = [*(f"Station {n + 1}" for n in range(min(stations, MAX_STATIONS_SHOWN))), "Average"]
    rows = []
    for name, one in _contenders(track).items():
        scored = [*one["stations"][:MAX_STATIONS_SHOWN], one["all_stations"]]
        rows.append(
            [title(name), *(percent(part, figure) for part in scored for figure in ("accuracy", "f1"))]
        )
        if stations == 2 and name in PAPER_TABLE:
            rows.append(["in Makris et al.", *_published(name)])
    columns = [f"{place} {figure}" for place in places for figure in ("accuracy", "F1")]
    return Section("Each station's test rows", rows, ["", *columns])


def recall(results: Results, track: Results) -> Section:
    rows = [
        [title(name), *(percent({label: one["recall"].get(label)}, label) for label in results["classes"])]
        for name, one in _contenders(track).items()
    ]
    return Section("Recall by class", rows, ["", *results["classes"]])


def cost(track: Results) -> Section:
    rows = [
        [title(name), f"{one['bytes_per_round']:,}", f"{one['seconds_per_round']:.2f}", one["refused_rounds"]]
        for name, one in track["strategies"].items()
    ]
    columns = ["", "Bytes, both ways", "Seconds, stations in turn", "Refused rounds, all seeds"]
    return Section("Cost of a round", rows, columns)


def _contenders(track: Results) -> Results:
    hidden = {f"{ALONE}{n + 1}" for n in range(MAX_STATIONS_SHOWN, len(track["training_rows"]))}
    return {
        name: one for name, one in (track["strategies"] | track["baselines"]).items() if name not in hidden
    }


def _published(name: str) -> list[str]:
    return (
        [f"{value:.2f}" for pair in PAPER_TABLE[name] for value in pair] if name in PAPER_TABLE else ["-"] * 6
    )
