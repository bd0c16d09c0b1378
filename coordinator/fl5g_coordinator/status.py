"""Asking a coordinator how it is, and laying the answer out. Light enough to answer at once."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from fl5g_shared.cli.display import Section, Status, ago, percent
from fl5g_shared.service import status_socket

SHOWN_ROUNDS = 10
SHOWN_NAMES = 3  # of the stations that have the same problem


def read_status(state_dir: Path) -> Status:
    """Raises StateError when no coordinator runs there."""
    return status_socket.ask(state_dir, "coordinator")


def lay_out(status: Status) -> Iterator[Section]:
    yield Section(
        f"Federation {status['federation']} at {status['address']}",
        [
            ("model", f"{status['model_version']}{' (pinned)' if status['pinned'] else ''}"),
            ("state", "a run is under way" if status["training"] else "waiting for new labels"),
            ("console", status.get("console")),
            ("rounds", status["rounds"]),
            ("strategy", status["strategy"]),
            ("certificate", time.strftime("good until %Y-%m-%d", time.gmtime(status["certificate_expires"]))),
            ("last error", _last_error(status)),
        ],
    )
    yield Section(
        "Stations",
        [_station_row(name, station) for name, station in status["stations"].items()],
        ("name", "online", "last contact", "model", "labels", "accuracy", "false alarms", "last error"),
    )
    refused = {name: station.get("labels_refused") for name, station in status["stations"].items()}
    if any(refused.values()):
        yield Section("Refused labels", [each for each in refused.items() if each[1]], ("station", "why"))
    if pending := status.get("pending_stations"):
        yield Section(
            "Pending since the restore, and shut out",
            [
                (name, f"`fl5g-coordinator admit {name}` if it still belongs, or else `revoke`")
                for name in pending
            ],
        )
    yield Section(
        "Latest rounds",
        [_round_row(record) for record in status["history"][-SHOWN_ROUNDS:]],
        ("began", "round", "model", "outcome", "seconds", "trained", "accuracy", "problems"),
    )


def by_reason(problems: Mapping[str, str]) -> list[str]:
    """Stations' problems in a round, with each reason given once."""
    stations = defaultdict(list)
    for name, reason in problems.items():
        stations[reason].append(name)
    lines = []
    for reason, names in stations.items():
        more = f" and {len(names) - SHOWN_NAMES} more" if len(names) > SHOWN_NAMES else ""
        lines.append(f"{', '.join(names[:SHOWN_NAMES])}{more}: {reason}")
    return lines


def _station_row(name: str, station: Status) -> tuple[object, ...]:
    return (
        *(name, station["online"], ago(station["last_contact"])),
        f"{station['model_version']} (pinned)" if station["pinned"] else station["model_version"],
        {label: count for label, count in station["labels"].items() if count}
        | ({"windows": station["windows"]} if station.get("windows") else {}),
        *(percent(station["accuracy"]), percent(station["false_alarm_rate"]), _last_error(station)),
    )


def _round_row(record: Status) -> tuple[object, ...]:
    problems = record["failed"] | record["dropped"] | record["refusals"]
    return (
        *(ago(record["started"]), record["number"], record["version"], record["outcome"]),
        *(round(record["seconds"], 1), len(record["trained"]), percent(record["accuracy"])),
        [*by_reason(problems), *filter(None, [record.get("error")])],
    )


def _last_error(of: Status) -> str | None:
    return f"{of['last_error']} ({ago(of['last_error_at'])})" if of["last_error"] else None
