"""Rounds, models and what the fleet was taught; pinning and rolling back."""

from collections import Counter
from itertools import islice

from msgspec.structs import asdict

from fl5g_coordinator.console import charts
from fl5g_coordinator.console.pages.incidents import describe_review
from fl5g_coordinator.console.visit import Change, Fields, Page, Read, Values, Visit
from fl5g_coordinator.fleet import queries
from fl5g_coordinator.metrics import station_status
from fl5g_coordinator.training.model_store import ModelStore

CHARTED_ROUNDS, SHOWN_REVIEWS, SHOWN_REFUSALS = 60, 20, 50


class Choice(Fields, frozen=True):
    version: int | None = None


def learning(visit: Visit) -> Values:
    """Lists are newest first."""
    coordinator = visit.coordinator
    history, checkpoint = coordinator.cache.history, ModelStore(visit.state_dir).checkpoint()
    stations = {name: station_status(coordinator, name) for name in coordinator.registry.stations()}
    labels = Counter[str]()
    for station in stations.values():
        labels.update(station["labels"])
    with queries.reading(visit.state_dir) as found:
        reviews = [describe_review(each) for each in found.latest_reviews(SHOWN_REVIEWS)]
    return {
        "model_version": checkpoint.global_version,
        "pinned": checkpoint.pinned,
        "training": coordinator.training,
        "strategy": coordinator.settings.learning.strategy,
        "total_rounds": history.total_rounds,
        "rounds": [asdict(record) for record in reversed(history.rounds)],
        "models": [asdict(entry) for entry in reversed(checkpoint.entries)],
        "classes": checkpoint.classes,
        "labels": dict((+labels).most_common()),
        "windows": sum(station["windows"] for station in stations.values()),
        "taught": dict(Counter(name for record in history.rounds for name in record.taught).most_common()),
        "labels_refused": {name: why for name, one in stations.items() if (why := one["labels_refused"])},
        "reviews": reviews,
    }


def page(visit: Visit) -> Values:
    values = learning(visit)
    kinds = {"refusals": "refused the model", "dropped": "update dropped", "failed": "no usable reply"}
    refusals = (
        (record["started"], name, what, why)
        for record in values["rounds"]
        for key, what in kinds.items()
        for name, why in record[key].items()
    )
    return values | {
        "chart": charts.accuracy(visit.coordinator.cache.history.rounds[-CHARTED_ROUNDS:]),
        "refusals": list(islice(refusals, SHOWN_REFUSALS)),
    }


def pin(visit: Visit) -> Values:
    version = ModelStore(visit.state_dir).pin(visit.fields(Choice).version)
    visit.record("model pin", f"version {version}")
    return _model(visit)


def unpin(visit: Visit) -> Values:
    visit.fields(Fields)
    ModelStore(visit.state_dir).unpin()
    visit.record("model unpin")
    return _model(visit)


def rollback(visit: Visit) -> Values:
    store, chosen = ModelStore(visit.state_dir), visit.fields(Choice).version
    version = store.checkpoint().earlier() if chosen is None else chosen
    visit.record("model rollback", f"model {version}, as version {store.rollback(version)}")
    return _model(visit)


def _model(visit: Visit) -> Values:
    checkpoint = ModelStore(visit.state_dir).checkpoint()
    return {"model_version": checkpoint.global_version, "pinned": checkpoint.pinned}


ROUTES: list[Page | Read | Change] = [
    Page("/learning", "learning", page),
    Read("/learning", learning),
    Change("/model/pin", pin, "/learning"),
    Change("/model/unpin", unpin, "/learning"),
    Change("/model/rollback", rollback, "/learning"),
]
