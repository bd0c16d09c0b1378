"""The checks of `fl5g-agent doctor`: of this host, of the running agent, and of the coordinator."""

import importlib.util
import os
import shlex
import shutil
import stat
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from fl5g_agent.detection.rules import RuleSet
from fl5g_agent.federation import client
from fl5g_agent.models import ModelStore
from fl5g_agent.settings import AgentSettings
from fl5g_agent.status import SENSOR_DROPS, drops_of, problems, sensor_is_up, sensors, unparsed_warning
from fl5g_shared.cli import config
from fl5g_shared.cli.display import Status, ago, printable
from fl5g_shared.errors import Fl5gError, StateError
from fl5g_shared.federation import check_in
from fl5g_shared.model.model import DEFAULT_MODEL, load_live
from fl5g_shared.service import state, status_socket

SERVICE_STATE = Path("/var/lib/fl5g-agent")
SERVICE_CONFIG = Path("/etc/fl5g/agent.toml")
LEAST_FREE, LOW_FREE = 200e6, 1e9  # bytes
WARN_DAYS = 14  # a coordinator renews its certificate well before this
QUIET_SECONDS = 60
MOST_REJECTED = 0.01

_STORAGE = "check the disk and the permissions, then restart the agent"
_FIXES = {
    "model": "fix the model check above, or go back with `fl5g-agent model rollback`",
    "outputs": "bring the receiver back, or correct [outputs] and reload; alerts wait in a spool meanwhile",
    "response": "`fl5g-agent incidents show` has the command's output; correct [response] and restart",
    "buffer": _STORAGE,
    "history": _STORAGE,
    "federation": "fix the coordinator checks below; if they pass, see the agent's log",
    "sensors": "retire unused ones with `fl5g-agent sensors retire`, or repair or delete sensors.json",
    "config": "correct the configuration and reload",
    "rules": "correct the file that `incidents.rules` names; it is read again when it changes",
    "policy": "correct the station's own rules, or the policy at the coordinator; it is sent again by itself",
    "allow": "correct allow.toml in the state directory; it is read again when it changes",
}


class CheckResult(NamedTuple):
    result: Literal["ok", "warn", "fail"]
    check: str
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        line = f"{self.result.upper():<5}{self.check:<14}{printable(self.detail)}"
        return f"{line}\n{'fix: ':>19}{printable(self.fix)}" if self.fix else line


def ok(check: str, detail: str) -> CheckResult:
    return CheckResult("ok", check, detail)


def warn(check: str, detail: object, fix: str) -> CheckResult:
    return CheckResult("warn", check, str(detail), fix)


def fail(check: str, detail: object, fix: str) -> CheckResult:
    return CheckResult("fail", check, str(detail), fix)


def run_checks(state_dir: Path, config: Path | None) -> Iterator[CheckResult]:
    """A check that fails skips only those that would fail for the same reason."""
    is_service = state_dir == SERVICE_STATE
    settings, loaded = configuration(config or (SERVICE_CONFIG if is_service else None), state_dir)
    yield loaded
    if not os.access(state_dir, os.R_OK | os.X_OK):
        detail = f"{state_dir} is missing, or closed to this user"
        yield fail("permissions", detail, "for the service, use sudo; otherwise start `fl5g-agent run` there")
        return
    yield permissions(state_dir)
    yield disk(state_dir)
    yield model(state_dir, settings.model)
    if is_service and os.geteuid() == 0:
        yield firewall()
    try:
        yield from check_running(status_socket.ask(state_dir, "agent"), time.time())
    except (StateError, OSError) as error:
        by_systemd = "sudo systemctl restart fl5g-agent; if it fails, see journalctl -u fl5g-agent"
        yield fail("agent", error, by_systemd if is_service else "start it with `fl5g-agent run`")
    yield from check_coordinator(state_dir)


def configuration(path: Path | None, state_dir: Path) -> tuple[AgentSettings, CheckResult]:
    """The settings, or the defaults if they cannot be read, so that the other checks can go on."""
    if path is None:
        return AgentSettings(), ok("configuration", "the defaults; name a file with --config")
    try:
        settings = config.load(AgentSettings, path)
        with state.as_owner(state_dir):
            path.read_bytes()
            RuleSet(settings.incidents)
    except Fl5gError as error:
        fix = "correct the file; a running agent keeps its settings, but would not start again"
        return AgentSettings(), fail("configuration", error, fix)
    except OSError as error:
        fix = "make the file readable by the agent's user, or name another with --config"
        return AgentSettings(), fail("configuration", error, fix)
    return settings, ok("configuration", str(path))


def permissions(state_dir: Path) -> CheckResult:
    folder, quoted = state_dir.stat(), shlex.quote(str(state_dir))
    closing, exposed = f"chmod 700 {quoted}", False
    for path, found in _entries(state_dir):
        if found.st_uid != folder.st_uid:
            fix = f"sudo chown -R --reference={quoted} {quoted}"
            return fail("permissions", f"{path} does not belong to the owner of {state_dir}", fix)
        if not found.st_mode & stat.S_IRUSR or (path.is_dir() and not found.st_mode & stat.S_IWUSR):
            return fail("permissions", f"the agent cannot use {path}", f"chmod -R u+rwX {quoted}")
        exposed |= path.parent == state_dir and bool(found.st_mode & stat.S_IROTH)
    if folder.st_mode & stat.S_IRWXU != stat.S_IRWXU:
        return fail("permissions", f"the agent cannot write in {state_dir}", closing)
    if folder.st_mode & stat.S_IWOTH or (exposed and folder.st_mode & stat.S_IXOTH):
        return fail("permissions", f"other users can read or change files in {state_dir}", closing)
    if folder.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        return warn("permissions", f"other users can enter {state_dir}", closing)
    return ok("permissions", f"{state_dir} is its owner's alone")


def _entries(state_dir: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in state_dir.rglob("*"):
        with suppress(FileNotFoundError, PermissionError):  # files come and go while the agent runs
            if not path.is_symlink():
                yield path, path.stat()


def disk(state_dir: Path) -> CheckResult:
    if os.statvfs(state_dir).f_flag & os.ST_RDONLY:
        return fail("disk", f"{state_dir} is on a read-only file system", "check the disk, and remount it")
    free = shutil.disk_usage(state_dir).free
    detail = f"{free / 1e9:.1f} GB free for {state_dir}"
    if free >= LOW_FREE:
        return ok("disk", detail)
    fix = "free space: on a full disk, labels, history, new models and undelivered alerts are not kept"
    return (fail if free < LEAST_FREE else warn)("disk", detail, fix)


def model(state_dir: Path, initial: Path | None) -> CheckResult:
    current = ModelStore(state_dir).current
    path, fix = DEFAULT_MODEL, "install fl5g again"
    try:
        load_live(path)
        if initial:
            path, fix = initial, "set `model` to a live-profile model from `fl5g train`, or remove the key"
            load_live(path)
        if current.exists():
            path, fix = current, f"delete {current}; a federation delivers its model again"
        return ok("model", f"version {load_live(path).info.version} loads from {path}")
    except (Fl5gError, OSError) as error:
        return fail("model", error, fix)


def firewall() -> CheckResult:
    with suppress(FileNotFoundError):
        listing = subprocess.run(
            ["/usr/sbin/nft", "list", "chain", "ip", "fl5g", "output"], capture_output=True
        )
        if b"reject" in listing.stdout:
            return ok("firewall", "other users cannot reach the SuperNode")
    fix = "sudo systemctl reload-or-restart fl5g-agent"
    return fail("firewall", "the rule that keeps other users from the SuperNode is not loaded", fix)


def check_running(status: Status, now: float) -> Iterator[CheckResult]:
    yield ok("agent", f"process {status['pid']}, started {ago(status['started'])}")
    for part, error in problems(status).items():
        yield fail(part, error, _FIXES.get(part, "see the agent's log"))
    yield _arrivals(status, now)
    yield from _losses(status)
    for name, origin in sensors(status).items():
        yield _sensor(name, origin)


def _arrivals(status: Status, now: float) -> CheckResult:
    last = max((origin["last_flow"] or 0 for origin in status["origins"].values()), default=0)
    if status["classified"] and now - last < QUIET_SECONDS:
        return ok("flows", f"{status['classified']:,} classified, the last {ago(last)}")
    detail = f"the last flow came {ago(last)}" if status["classified"] else "no flow has been classified"
    if any(map(sensor_is_up, sensors(status).values())):
        return warn(
            "flows", detail, "the sensor runs but its link is idle: check its interface, filter or log"
        )
    return fail("flows", detail, f"start fl5g-sensor or fl5g-replay, sending to {status['listen']}")


def _losses(status: Status) -> Iterator[CheckResult]:
    if status["rejected"] > MOST_REJECTED * status["received"]:
        detail = f"{status['rejected']:,} of {status['received']:,} were rejected: {status['last_rejection']}"
        yield warn("records", detail, "correct the sender; fl5g-sensor and fl5g-replay send the right form")
    if dropped := {reason: n for reason, n in status["messages"].items() if n and reason != "total"}:
        detail = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
        yield warn("messages", detail, "a restart loses a few; if these grow, see `fl5g-agent status`")
    if missed := [f"{n:,} {topic}" for topic, n in status.get("publish_dropped", {}).items() if n]:
        yield warn("subscribers", f"{', '.join(missed)} were dropped", "make the subscriber read faster")


def _sensor(name: str, origin: Status) -> CheckResult:
    health = origin["health"]
    if not sensor_is_up(origin):
        detail = f"{name}, last heard {ago(origin['last_heard'])}: {health.get('error') or 'no heartbeat'}"
        fix = "on its host, see journalctl -u fl5g-sensor; if it is gone, `fl5g-agent sensors retire NAME`"
        return fail("sensor", detail, fix)
    if blind := unparsed_warning(origin):
        fix = "look at the link with tcpdump: mirror it where it is plain IP, or set a filter for the rest"
        return fail("sensor", f"{name}: {blind}", fix)
    counts = drops_of(origin, SENSOR_DROPS["packets"] + SENSOR_DROPS["records"])
    if drops := [f"{key} {count}" for key, count in counts.items() if count]:
        fix = "raise capture_buffer_mb or backlog_flows in sensor.toml, or set a filter"
        return warn("sensor", f"{name}: {', '.join(drops)}", fix)
    return ok("sensor", f"{name} is {health.get('state', 'up')}")


def check_coordinator(state_dir: Path) -> Iterator[CheckResult]:
    try:
        kit = client.joined(state_dir)
        if kit and importlib.util.find_spec("cryptography"):  # a base install has none, and does not train
            client.check_keys(kit, client.kit_file(state_dir))
    except (StateError, OSError) as error:
        yield fail("coordinator", error, "enrol the station again, and `fl5g-agent join` with the new kit")
        return
    if kit is None:
        yield ok("coordinator", "none: this station has joined no federation, and only detects")
        return
    try:
        contact = client.contact(kit)
    except (client.ContactError, OSError) as error:
        fix = f"see `fl5g-coordinator status` there, and that {kit.address} is open to this host"
        yield fail("coordinator", error, fix)
        return
    yield ok("coordinator", f"{kit.address} admits this station as {kit.name}")
    yield from check_contact(contact, time.time())


def check_contact(contact: client.Contact, now: float) -> Iterator[CheckResult]:
    days = (contact.certificate_expires - now) / 86400
    detail = f"the coordinator's expires in {days:.0f} days"
    if days < WARN_DAYS:
        yield warn("certificate", detail, "sudo fl5g-coordinator renew, on the coordinator")
    else:
        yield ok("certificate", detail)
    if contact.clock_problem:
        yield fail(
            "clock", contact.clock_problem, "sudo apt install systemd-timesyncd, or another NTP client"
        )
    else:
        yield ok("clock", f"{contact.clock_offset:+.1f} s from the coordinator's")
    if conflict := check_in.this_version().conflict(contact.reply.release):
        yield fail("release", conflict, "install the same release of fl5g on both")
