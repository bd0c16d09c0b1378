"""A running coordinator's status, as plain values and as Prometheus metrics."""

import time
from collections.abc import Iterator
from typing import Any

import msgspec
from prometheus_client.core import Metric

from fl5g_coordinator.coordinator import Coordinator
from fl5g_shared.cli.display import Status
from fl5g_shared.service.metrics import counter, gauge

RECORDED = (
    *("last_contact", "model_version", "pinned", "labels"),
    *("accuracy", "false_alarm_rate", "last_error", "last_error_at"),
)


def status_of(coordinator: Coordinator, certificate_expires: float) -> Status:
    history, checkpoint = coordinator.cache.history, coordinator.cache.checkpoint
    error, error_at = coordinator.last_error or (None, None)
    return {
        "federation": coordinator.identity.federation,
        "address": coordinator.identity.address,
        "console": coordinator.console_url,
        "release": coordinator.release.name,
        "training": coordinator.training,
        "rounds": history.total_rounds,
        "model_version": checkpoint.global_version,
        "pinned": checkpoint.pinned,
        "strategy": coordinator.settings.learning.strategy,
        "interval": float(coordinator.settings.interval),
        "certificate_expires": certificate_expires,
        "last_error": error,
        "last_error_at": error_at,
        "stations": {name: station_status(coordinator, name) for name in coordinator.registry.stations()},
        "pending_stations": list(coordinator.registry.pending()),
        "history": msgspec.to_builtins(history.rounds),
    }


def station_status(coordinator: Coordinator, name: str) -> dict[str, Any]:
    """What the rounds have recorded, overlaid with the station's latest check-in."""
    record = coordinator.cache.station(name)
    connection = coordinator.connection(name)
    station = {
        "online": coordinator.is_ready(name),
        **{key: getattr(record, key) for key in RECORDED},
        "new_labels": coordinator.has_new_labels(name),
        "windows": connection.report.windows if connection.report else 0,
        "release": None,
        "labels_refused": coordinator.labels_refused(name),
        "bytes_received": connection.bytes_in,
        "bytes_sent": connection.bytes_out,
    }
    if report := connection.report:
        heard = time.time() - (time.monotonic() - connection.checked_in)
        station |= {"last_contact": heard, "release": report.release.name, "pinned": report.pinned}
        station |= {"model_version": report.model_version or 0, "labels": report.labels}
        if error := report.release.conflict(coordinator.release) or report.error:
            station |= {"last_error": error, "last_error_at": heard}
    return station


def metrics_of(status: Status) -> Iterator[Metric]:
    def by_station(name: str, meaning: str, key: str) -> Metric:
        values = {station: values[key] for station, values in status["stations"].items()}
        return gauge(f"fl5g_station_{name}", meaning, values, by="station")

    last = status["history"][-1] if status["history"] else {}
    accepted = last["outcome"] == "accepted" if last else None
    expires = status["certificate_expires"]
    for name, meaning, value in (
        ("model_version", "The global model's version", status["model_version"]),
        ("training", "Whether a run is under way", status["training"]),
        ("pinned", "Whether an operator has pinned the fleet", status["pinned"]),
        ("certificate_expiry_timestamp_seconds", "When the certificate expires", expires),
        ("pending_stations", "Stations to admit or revoke after a restore", len(status["pending_stations"])),
        ("last_round_timestamp_seconds", "When the last round began", last.get("started")),
        ("last_round_duration_seconds", "How long it took", last.get("seconds")),
        ("last_round_accepted", "Whether its model was accepted", accepted),
    ):
        yield gauge(f"fl5g_coordinator_{name}", meaning, value)
    yield counter("fl5g_coordinator_rounds", "Rounds run", status["rounds"])
    yield by_station("online", "Whether the station can take part in a round", "online")
    yield by_station("last_contact_timestamp_seconds", "When it was last heard from", "last_contact")
    yield by_station("model_version", "The version that it runs", "model_version")
    yield by_station("accuracy", "Its model's accuracy on its hold-out", "accuracy")
    yield by_station(
        "false_alarm_rate", "The share of its benign hold-out that is flagged", "false_alarm_rate"
    )
    labels = {name: sum(station["labels"].values()) for name, station in status["stations"].items()}
    yield gauge("fl5g_station_labels", "Labelled flows in its buffer", labels, by="station")
