"""What a station tells its coordinator of its incidents and its health. Nothing else about them leaves it."""

import re
from collections.abc import Collection
from pathlib import Path

import msgspec

from fl5g_agent import status as agent_status
from fl5g_agent.store import incidents, labels
from fl5g_agent.store.incidents import INCIDENTS, StoredIncident
from fl5g_shared.cli.display import Status
from fl5g_shared.federation import check_in, sync
from fl5g_shared.federation.sync import Health, IncidentReport

NEWEST = 10_000  # incidents that are looked at for changes
_ADDRESS = re.compile(r"(?:[0-9a-f]{0,4}:){2,}(?:\d+(?:\.\d+){3}|[0-9a-f]*)|\d+(?:\.\d+){3}", re.IGNORECASE)

Version = tuple[float, str | None]  # when an incident was last updated, and the operator's judgement


class Reports:
    """The incident history is the queue: what differs from its last acknowledged report is sent.

    So reports wait out a partition for as long as the history keeps them, and a new `Reports` sends them all.
    """

    def __init__(self, state_dir: Path, share: Collection[str]) -> None:
        self._state_dir, self._share = state_dir, share
        self._acknowledged: dict[str, Version] = {}
        self._sent: dict[str, Version] = {}
        self.waiting = 0

    def next_batch(self) -> tuple[IncidentReport, ...]:
        self._sent = {}
        with labels.LABELS.reading(self._state_dir) as db:
            judgements = {label.incident: label.action.value for label in labels.active(db)}
        with INCIDENTS.reading(self._state_dir) as db:
            stored = {key: (time, judgements.get(key)) for key, time in incidents.updates(db, NEWEST).items()}
            self._acknowledged = {
                key: was for key, was in self._acknowledged.items() if stored.get(key) == was
            }
            changed = [key for key in stored if key not in self._acknowledged]
            sent = {key: stored[key] for key in changed[: sync.MAX_INCIDENTS]}
            wanted = msgspec.json.encode(list(sent)).decode()
            batch = incidents.read(db, "id IN (SELECT value FROM json_each(?))", wanted)
        self._sent, self.waiting = sent, len(changed)
        return tuple(report_of(each, judgements.get(each.id), self._share) for each in batch)

    def acknowledge(self) -> None:
        """The last batch has arrived."""
        self._acknowledged |= self._sent
        self.waiting -= len(self._sent)
        self._sent = {}


def report_of(incident: StoredIncident, judgement: str | None, share: Collection[str]) -> IncidentReport:
    record = incident.record
    metadata, totals = record["alert"]["metadata"], record.get("flow", {})
    reason = incident.metadata("reason").rpartition("When it opened: ")[2]
    subscribers = *metadata.get("subscriber", ()), *metadata.get("victim_subscriber", ())
    optional = {
        "victim": incident.metadata("victim_network") or record.get("dest_ip", ""),
        "sources": metadata.get("top_sources", [])[: sync.MAX_WORDS],
        "teids": [*metadata.get("teid", ()), *metadata.get("victim_teid", ())][: sync.MAX_WORDS],
        "subscribers": [name[: sync.MAX_WORD] for name in subscribers if name][: sync.MAX_WORDS],
    }
    counts = {
        "flows": int(incident.metadata("flows") or 0),
        "packets": totals.get("pkts_toserver", 0),
        "bytes": totals.get("bytes_toserver", 0),
        **{key: int(incident.metadata(key) or 0) for key in ("pps", "bps", "peak_pps", "peak_bps")},
    }
    fields = {
        "id": incident.id,
        "kind": incident.metadata("kind"),
        "class_name": incident.metadata("class"),
        "attack": record["alert"]["signature"].removeprefix("FL5G "),
        "rule": incident.metadata("rule"),
        "opened": incident.opened,
        "updated": incident.updated,
        "is_open": incident.metadata("phase") != "close",
        "reason": without_addresses(reason),
        "judgement": judgement,
        **{key: min(max(count, 0), check_in.MAX_NUMBER) for key, count in counts.items()},
        **{key: optional[key] for key in share},
    }
    return msgspec.convert(fields, IncidentReport)


def without_addresses(text: str) -> str:
    """Text that is fit to send: as short as a message allows, with "one host" for each address."""
    return _ADDRESS.sub("one host", text)[: check_in.MAX_TEXT]


def health_of(status: Status) -> Health:
    sensors = agent_status.sensors(status).values()
    drop_keys = [key for keys in agent_status.SENSOR_DROPS.values() for key in keys]
    dropped = (
        status["messages"]["lost"],
        status["history"]["incidents_dropped"],
        *(output["dropped"] for output in agent_status.outputs_of(status).values()),
        *(count for sensor in sensors for count in agent_status.drops_of(sensor, drop_keys).values()),
    )
    blind = any(agent_status.unparsed_warning(one) or not agent_status.sensor_is_up(one) for one in sensors)
    return Health(
        status["started"],
        status["received"],
        status["rejected"],
        min(max(sum(dropped), 0), check_in.MAX_NUMBER),
        status["model_version"],
        (*["capture"] * blind, *agent_status.problems(status))[: sync.MAX_WORDS],
    )
