"""Checks of a running agent, from its status."""

from collections.abc import Iterator

from fl5g_agent.doctor.finding import Finding, fail, ok, warn
from fl5g_agent.status_view import SENSOR_DROPS, drops_of, problems, sensor_is_up, sensors
from fl5g_shared.process.display import Status, ago

QUIET_SECONDS = 60
MOST_REJECTED = 0.01

_STORAGE = "check the disk and the permissions, then restart the agent"
_FIXES = {
    "model": "mend the model check above, or go back with `fl5g-agent model rollback`",
    "outputs": "bring the receiver back, or correct [outputs] and reload; alerts wait in a spool meanwhile",
    "buffer": _STORAGE,
    "history": _STORAGE,
    "federation": "mend the coordinator checks below; if they pass, see the agent's log",
    "sensors": "retire unused ones with `fl5g-agent sensors retire`, or mend or delete sensors.json",
    "config": "correct the configuration and reload",
    "allow": "correct allow.toml in the state directory; it is read again when it changes",
}


def findings(status: Status, now: float) -> Iterator[Finding]:
    yield ok("agent", f"process {status['pid']}, started {ago(status['started'])}")
    for part, error in problems(status).items():
        yield fail(part, error, _FIXES.get(part, "see the agent's log"))
    yield _arrivals(status, now)
    yield from _losses(status)
    for name, origin in sensors(status).items():
        yield _sensor(name, origin)


def _arrivals(status: Status, now: float) -> Finding:
    last = max((origin["last_flow"] or 0 for origin in status["origins"].values()), default=0)
    if status["classified"] and now - last < QUIET_SECONDS:
        return ok("flows", f"{status['classified']:,} classified, the last {ago(last)}")
    detail = f"the last flow came {ago(last)}" if status["classified"] else "no flow has been classified"
    if any(map(sensor_is_up, sensors(status).values())):
        return warn("flows", detail, "the sensor runs but its link is idle: check its interface and filter")
    return fail("flows", detail, f"start fl5g-sensor or fl5g-replay, sending to {status['listen']}")


def _losses(status: Status) -> Iterator[Finding]:
    if status["rejected"] > MOST_REJECTED * status["received"]:
        detail = f"{status['rejected']:,} of {status['received']:,} were rejected: {status['last_rejection']}"
        yield warn("records", detail, "correct the sender; fl5g-sensor and fl5g-replay send the right form")
    if dropped := {reason: n for reason, n in status["messages"].items() if n and reason != "total"}:
        detail = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
        yield warn("messages", detail, "a restart loses a few; if these grow, see `fl5g-agent status`")
    if missed := [f"{n:,} {topic}" for topic, n in status.get("publish_dropped", {}).items() if n]:
        yield warn("subscribers", f"{', '.join(missed)} were dropped", "make the subscriber read faster")


def _sensor(name: str, origin: Status) -> Finding:
    health = origin["health"]
    if not sensor_is_up(origin):
        detail = f"{name}, last heard {ago(origin['last_heard'])}: {health.get('error') or 'no heartbeat'}"
        fix = "on its host, see journalctl -u fl5g-sensor; if it is gone, `fl5g-agent sensors retire NAME`"
        return fail("sensor", detail, fix)
    counts = drops_of(origin, SENSOR_DROPS["packets"] + SENSOR_DROPS["records"])
    if drops := [f"{key} {count}" for key, count in counts.items() if count]:
        fix = "raise capture_buffer_mb or backlog_flows in sensor.toml, or set a filter"
        return warn("sensor", f"{name}: {', '.join(drops)}", fix)
    return ok("sensor", f"{name} is {health.get('state', 'up')}")
