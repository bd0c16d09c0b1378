"""Alerts as records of Suricata's EVE format."""

import math
from datetime import UTC, datetime
from typing import Any

from fl5g_agent.incidents.alert import Alert, Tunnel
from fl5g_agent.incidents.community_id import community_id
from fl5g_shared.cli.display import printable
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import Proto, State
from fl5g_shared.rules.attacks import Attack

SAMPLES_SHOWN = 5
# A flow time below this is a time of day, and one above is past the year 9999: neither makes a date.
DATED = (86_400, 253_402_300_800)

_DENIAL = ("Attempted Denial of Service", 2, "TA0040", "Impact")
_DISCOVERY = ("Detection of a Network Scan", 3, "TA0007", "Discovery")
_GUESSING = ("Attempted User Privilege Gain", 2, "TA0006", "Credential Access")
_ABUSE = ("Potentially Bad Traffic", 2, "TA0001", "Initial Access")


def to_eve(alert: Alert, host: str) -> dict[str, Any]:
    signature, totals = alert.attack.value, alert.totals
    category, severity, tactic_id, tactic = (
        _GUESSING
        if alert.attack is Attack.PASSWORD_GUESSING
        else {"scan": _DISCOVERY, "abuse": _ABUSE}.get(alert.kind, _DENIAL)
    )
    metadata = {
        "phase": alert.phase,
        "kind": alert.kind,
        "class": alert.class_name,
        "incident_id": alert.incident_id,
        "origin": alert.origin,
        "model_version": alert.model_version,
        "rule": alert.rule,
        "basis": alert.basis,
        "shape_suffices": str(alert.shape_suffices).lower(),
        "reason": alert.reason,
        "flows": totals.flows,
        "flagged": totals.flagged,
        "sources": alert.sources or None,
        "victim_network": alert.network,
        "direction": alert.direction,
        "forged": "true" if alert.forged else None,
        "mitre_tactic_id": tactic_id,
        "mitre_tactic_name": tactic,
        "mitre_technique_id": alert.technique,
    }
    lists = {name: [str(value)] for name, value in _present(metadata).items()}
    lists["top_sources"] = list(alert.top_sources)
    lists["sample_flows"] = _describe(alert.samples.take(slice(SAMPLES_SHOWN)))
    lists |= _tunnel_metadata(alert)
    lists["community_id"] = _community_ids(alert.samples.take(slice(SAMPLES_SHOWN)))
    lists |= {"main_sources": list(alert.main_sources), "proven_sources": list(alert.proven_sources)}
    lists["main_tunnels"] = [
        f"{each.source} {each.destination} {each.teid:#010x} {each.address or '-'}"
        for each in alert.main_tunnels
    ]
    if alert.rates:
        lists |= {name: [f"{rate:.0f}"] for name, rate in alert.rates._asdict().items()}
    flow = {
        "pkts_toserver": totals.packets_sent,
        "pkts_toclient": totals.packets_returned,
        "bytes_toserver": totals.bytes_sent,
        "bytes_toclient": totals.bytes_returned,
        "start": _flow_timestamp(alert.first),
        "end": _flow_timestamp(alert.last),
    }
    record = {
        "timestamp": _timestamp(alert.raised),
        "event_type": "alert",
        "host": host,
        "src_ip": alert.top_sources[0] if alert.top_sources else None,
        "dest_ip": alert.victim,
        "dest_port": alert.port,
        "proto": alert.proto,
        "tunnel": _outer(alert.tunnels[0] if alert.tunnels else alert.victim_tunnel),
        "alert": {
            "action": "allowed",
            "gid": 1,
            "signature_id": signature.id,
            "rev": 1,
            "signature": f"FL5G {signature.title}",
            "category": category,
            "severity": severity,
            "metadata": _present(lists),
        },
        "flow": _present(flow),
    }
    return _present(record)


def interrupted(last_record: dict[str, Any], now: float) -> dict[str, Any]:
    """The `close` of an incident that a crash left open, made from the last record sent about it."""
    metadata = last_record["alert"]["metadata"]
    reason = (
        f"Closed at restart, with the totals last reported before the agent died. {metadata['reason'][0]}"
    )
    alert = {**last_record["alert"], "metadata": {**metadata, "phase": ["close"], "reason": [reason]}}
    return {**last_record, "timestamp": _timestamp(now), "alert": alert}


def _outer(tunnel: Tunnel | None) -> dict[str, Any] | None:
    if tunnel is None:
        return None
    return {"src_ip": tunnel.source, "dest_ip": tunnel.destination, "proto": "UDP", "depth": 1}


def _tunnel_metadata(alert: Alert) -> dict[str, list[str]]:
    """`teid` and `gnb` have an entry for each sending tunnel, and `qfi` too unless none has one."""
    senders, victim = alert.tunnels, alert.victim_tunnel
    lists = {
        "teid": [f"{tunnel.teid:#010x}" for tunnel in senders],
        "gnb": [tunnel.source for tunnel in senders],
    }
    if any(tunnel.qfi is not None for tunnel in senders):
        lists["qfi"] = ["" if tunnel.qfi is None else str(tunnel.qfi) for tunnel in senders]
    if victim:
        lists |= {"victim_teid": [f"{victim.teid:#010x}"], "victim_gnb": [victim.destination]}
        lists["victim_qfi"] = [] if victim.qfi is None else [str(victim.qfi)]
    return lists


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, "", [])}


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f%z")


def _flow_timestamp(seconds: float | None) -> str | None:
    return _timestamp(seconds) if seconds is not None and DATED[0] < seconds < DATED[1] else None


def _describe(flows: Flows) -> list[str]:
    lines = []
    for row, (source, target) in enumerate(zip(flows.src.to_pylist(), flows.dst.to_pylist(), strict=True)):
        ends = f"{_end(source, flows['Sport'][row])} > {_end(target, flows['Dport'][row])} " if target else ""
        lines.append(
            f"{Proto(flows.proto[row]).name} {ends}{State(flows.state[row]).name}, "
            f"{flows['SrcPkts'][row]:.0f}/{flows['DstPkts'][row]:.0f} packets, "
            f"{flows['SrcBytes'][row]:.0f}/{flows['DstBytes'][row]:.0f} bytes, {flows['Dur'][row]:.3f} s"
        )
    return [printable(line) for line in lines]


def _community_ids(flows: Flows) -> list[str]:
    """One for each flow, unless none has one."""
    ends = flows.src.to_pylist(), flows["Sport"], flows.dst.to_pylist(), flows["Dport"]
    ids = [community_id(Proto(proto), *flow) for proto, *flow in zip(flows.proto, *ends, strict=True)]
    return ids if any(ids) else []


def _end(address: str, port: float) -> str:
    if math.isnan(port):
        return address
    return f"[{address}]:{port:.0f}" if ":" in address else f"{address}:{port:.0f}"
