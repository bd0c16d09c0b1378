"""Scoring incidents against a manifest: with the rules alone, the host model alone, and both."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl5g_agent.detection.engine import Engine
from fl5g_agent.detection.rules import RuleSet
from fl5g_agent.incidents.alert import Alert
from fl5g_agent.incidents.settings import IncidentSettings
from fl5g_lab.manifest import ATTACK_ROLES, ORDINARY_ROLES, Entry, Network, network
from fl5g_shared.cli.command import GTPU_PORTS
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.sources import Sources
from fl5g_shared.model.model import Model, Verdicts
from fl5g_shared.rules.language import HOST_MODEL

DETECTORS = ("rules", "host_model", "both")
STEP = 0.1  # seconds of flow time that an engine gets at once, and so the precision of a time to alert


def score_manifest(
    entries: Sequence[Entry], model: Model, gtpu_ports: Sequence[int] = GTPU_PORTS
) -> dict[str, Any]:
    roles = (*ATTACK_ROLES, *ORDINARY_ROLES)
    scored = [entry for entry in entries if entry.role in roles]
    if not scored:
        raise InputError(f"no file in the manifest has one of the roles {', '.join(roles)}")
    for entry in scored:
        if not entry.path.is_file():
            raise InputError(printable(f"the manifest lists {entry.path}, which is not a file"))
    files: list[dict[str, Any]] = [
        {"file": printable(entry.file), "role": entry.role, "family": printable(entry.family)}
        | score_flows(entry, flows_of(entry, gtpu_ports), model)
        for entry in scored
    ]
    return {
        "totals": {name: _totals([file[name] for file in files]) for name in DETECTORS},
        "skipped_roles": Counter(printable(entry.role) for entry in entries if entry.role not in roles),
        "files": files,
    }


def flows_of(entry: Entry, gtpu_ports: Sequence[int] = GTPU_PORTS) -> Iterator[Flows]:
    for source in Sources([entry.path], gtpu_ports):
        yield from (batch.flows for batch in source.batches if len(batch.flows))


def score_flows(
    entry: Entry, batches: Iterable[Flows], model: Model, detectors: Sequence[str] = DETECTORS
) -> dict[str, dict[str, Any]]:
    """Each detector's result. The engines are given flow time as their clock, so alerts are dated by it."""
    engines = {name: _engine(name, model) for name in detectors}
    alerts: dict[str, list[Alert]] = {name: [] for name in detectors}
    now, began = 0.0, math.inf
    for flows in batches:
        verdicts, times = model.classify(flows), flows["StartTime"]
        if entry.role in ATTACK_ROLES:
            attack = _among(flows.dst, entry.victims) & _among(flows.src, entry.sources)
            began = float(np.fmin.reduce(times[attack], initial=began))
        clock = np.fmax.accumulate(np.fmax(times, now))
        cuts = 1 + np.flatnonzero(np.diff(clock // STEP) * (entry.role in ATTACK_ROLES))
        for start, end in zip([0, *cuts], [*cuts, len(flows)], strict=True):
            rows, now = slice(start, end), float(clock[end - 1])
            some = flows.take(rows), Verdicts(verdicts.classes[rows], verdicts.confidence[rows])
            for name, engine in engines.items():
                alerts[name] += engine.observe(*some, "evaluate", model.info.version, now)
    return {name: _result(entry, alerts[name] + engines[name].close_all(now), began) for name in detectors}


def is_right(alert: Alert, kind: str, victims: Sequence[Network]) -> bool:
    named = [network(each) for each in (alert.victim, alert.network) if each]
    on_victim = any(victim.overlaps(each) for victim in victims for each in named)
    return kind in (alert.kind, "any") and (on_victim or not victims)


def _engine(detector: str, model: Model) -> Engine:
    engine = Engine(IncidentSettings())
    if detector == "host_model":
        engine.rules = RuleSet(IncidentSettings(), only=HOST_MODEL)
    if detector != "rules":
        engine.decisions.model = model.host
    return engine


def _among(addresses: Any, networks: Sequence[Network]) -> Any:
    if not networks:
        return np.ones(len(addresses), bool)
    distinct = pc.unique(addresses).to_pylist()
    listed = [each for each in distinct if _is_in(each, networks)]
    return np.asarray(pc.is_in(addresses, pa.array(listed, pa.string())))


def _is_in(address: str | None, networks: Sequence[Network]) -> bool:
    try:
        return any(map(network(address or "").overlaps, networks))
    except ValueError:  # a blank, or a MAC address
        return False


def _result(entry: Entry, alerts: Sequence[Alert], began: float) -> dict[str, Any]:
    incidents = {alert.incident_id for alert in alerts}
    if entry.role not in ATTACK_ROLES:
        return {"found": None, "seconds": None, "false": len(incidents), "wrong_kind": 0}
    right = [alert for alert in alerts if is_right(alert, entry.kind, entry.victims)]
    others = incidents - {alert.incident_id for alert in right}
    wrong_kind = others & {alert.incident_id for alert in alerts if entry.kind not in (alert.kind, "any")}
    return {
        "found": bool(right),
        "seconds": round(max(right[0].raised - began, 0), 1) if right and math.isfinite(began) else None,
        "false": len(others - wrong_kind),
        "wrong_kind": len(wrong_kind),
    }


def _totals(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    seconds = [each["seconds"] for each in results if each["seconds"] is not None]
    return {
        "found": sum(each["found"] is True for each in results),
        "missed": sum(each["found"] is False for each in results),
        "false": sum(each["false"] for each in results),
        "wrong_kind": sum(each["wrong_kind"] for each in results),
        "median_seconds": round(statistics.median(seconds), 1) if seconds else None,
        "longest_seconds": max(seconds, default=None),
    }
