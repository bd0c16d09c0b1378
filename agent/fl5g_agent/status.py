"""The agent's status, laid out for a person."""

import time
from collections.abc import Iterable, Iterator

from fl5g_shared.cli.display import Section, Status, ago, cell

PARTS = (
    "model",
    "outputs",
    "response",
    "buffer",
    "history",
    "labels",
    "federation",
    "config",
    "allow",
    "rules",
    "policy",
    "sensors",
)
SENSOR_SILENCE = 15  # seconds without a heartbeat
IDLE_SECONDS = 15
SENSOR_DROPS = {
    "packets": ("packets_dropped_by_kernel", "packets_dropped_by_sensor"),
    "records": ("records_dropped_by_argus", "records_dropped_by_sensor"),
}


def problems(status: Status) -> dict[str, str]:
    return {part: error for part in PARTS if (error := status.get(part, {}).get("error"))}


def sensors(status: Status) -> dict[str, Status]:
    return {name: origin for name, origin in status["origins"].items() if origin["health"] is not None}


def sensor_is_up(origin: Status) -> bool:
    return bool(time.time() - origin["last_heard"] < SENSOR_SILENCE and not origin["health"].get("error"))


def unparsed_warning(origin: Status) -> str | None:
    blind = origin["health"].get("mostly_unparsed") is True
    return "most packets cannot be parsed, so attacks in them are not seen" if blind else None


def drops_of(origin: Status, keys: Iterable[str]) -> dict[str, int]:
    """Any sender may report health, so a counter can be missing or not a number."""
    return {key: count for key in keys if isinstance(count := origin["health"].get(key), int)}


def lay_out(status: Status) -> Iterator[Section]:
    blind = {name: why for name, origin in sensors(status).items() if (why := unparsed_warning(origin))}
    yield Section("Problems", (problems(status) | blind).items())
    yield Section("Flows", _flows(status))
    yield Section("Origins", _origins(status), ("origin", "flows", "last flow", "state"))
    yield Section("Verdicts", [(name, count) for name, count in status["verdicts"].items() if count])
    yield Section("Incidents", [*_plain(status["incidents"]), ("alerts", status["alerts"])])
    outputs = [
        (name, *(one[key] for key in ("sent", "waiting", "dropped")))
        for name, one in outputs_of(status).items()
    ]
    yield Section("Outputs", outputs, ("output", "sent", "waiting", "dropped"))
    yield Section("Model", _model(status))
    yield Section("Federation", _federation(status["federation"], status.get("sync", {})))
    yield Section("Central policy", _policy(status.get("policy", {})))


def outputs_of(status: Status) -> dict[str, Status]:
    return {name: output for name, output in status["outputs"].items() if isinstance(output, dict)}


def _flows(status: Status) -> Iterator[tuple[str, object]]:
    yield "listening on", status["listen"]
    yield "started", ago(status["started"])
    yield from ((key, status[key]) for key in ("received", "classified", "rejected", "messages"))
    if status.get("no_verdict"):
        yield "without a verdict", status["no_verdict"]
    if any(status.get("publish_dropped", {}).values()):
        yield "dropped for slow subscribers", status["publish_dropped"]
    connections = status.get("connections", {})  # an agent may still run the release before this command's
    if dropped := {name: one["dropped"] for name, one in connections.items() if one["dropped"]}:
        yield "connections dropped", dropped
    if status["last_rejection"]:
        yield "last rejection", status["last_rejection"]
    if status["labelled"]:
        yield "labelled", f"{status['labelled']:,}, of which {status['relabelled']:,} relabelled as UDPFlood"
    if compared := status.get("compared", status["labelled"]):
        yield "verdict = label", f"{status['agreed'] / compared:.2%}"
    yield "in the buffer", status["buffer"]["flows"]


def _origins(status: Status) -> Iterator[tuple[object, ...]]:
    for name, origin in status["origins"].items():
        flowing = time.time() - (origin["last_flow"] or 0) < IDLE_SECONDS
        if origin["health"] is None:
            state = "sending" if flowing else "silent"
        elif sensor_is_up(origin):
            state = f"{'sending' if flowing else 'alive, link idle'} ({cell(dict(_plain(origin['health'])))})"
        else:
            why = origin["health"].get("error") or "no heartbeat"
            state = f"DOWN, last heard {ago(origin['last_heard'])}: {why}"
        yield name, origin["flows"], ago(origin["last_flow"]), state


def _model(status: Status) -> Iterator[tuple[str, object]]:
    yield "version", status["model_version"]
    yield "installed", ago(time.time() - status["model"]["age"])
    yield "swaps", status["swaps"]
    yield "drift", status["drift"]
    labels = status.get("labels", {})
    if labels.get("learnt") or labels.get("not_learnt"):
        yield "labels learnt", f"{labels['learnt']} of {labels['learnt'] + len(labels['not_learnt'])}"
    if labels.get("not_learnt"):
        yield "not learnt yet", ", ".join(f"label {number}" for number in labels["not_learnt"][-10:])


def _federation(federation: Status, sync: Status) -> Iterator[tuple[str, object]]:
    yield "joined", federation["joined"]
    if federation["joined"]:
        yield from (
            (key, federation[key]) for key in ("name", "coordinator", "training", "pinned", "restarts")
        )
        yield "last contact", ago(federation["last_contact"])
        yield "last report", ago(sync.get("last_sync"))
        if sync.get("error"):
            yield "reports waiting", f"{sync['waiting']:,}: {sync['error']}"
        if federation.get("labels_refused"):
            yield "labels refused", federation["labels_refused"]


def _policy(policy: Status) -> Iterator[tuple[str, object]]:
    if policy.get("version"):
        yield "version", policy["version"]
        yield "the fleet's allow rules", policy["allow_rules"]
        yield "the fleet's detection rules", policy["detection_rules"]
    elif policy.get("accepts") is False:
        yield "accepted", False


def _plain(counters: Status) -> list[tuple[str, object]]:
    return [(key.replace("_", " "), value) for key, value in counters.items() if key != "error"]
