"""The order of the checks. One that fails skips only those that would fail for the same reason."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from fl5g_agent.doctor import coordinator, host, running
from fl5g_agent.doctor.finding import Finding, fail
from fl5g_shared.errors import StateError
from fl5g_shared.process import status_socket

SERVICE_STATE = Path("/var/lib/fl5g-agent")
SERVICE_CONFIG = Path("/etc/fl5g/agent.toml")


def examine(state_dir: Path, config: Path | None) -> Iterator[Finding]:
    is_service = state_dir == SERVICE_STATE
    settings, finding = host.configuration(config or (SERVICE_CONFIG if is_service else None), state_dir)
    yield finding
    yield host.argus_runs(needed=not (settings.listen or "").startswith("tcp://"))
    if not os.access(state_dir, os.R_OK | os.X_OK):
        yield _out_of_reach(state_dir)
        return
    yield host.permissions(state_dir)
    yield host.disk(state_dir)
    yield host.model(state_dir, settings.model)
    if is_service and os.geteuid() == 0:
        yield host.firewall()
    try:
        yield from running.findings(status_socket.ask(state_dir, "agent"), time.time())
    except (StateError, OSError) as error:
        by_systemd = "sudo systemctl restart fl5g-agent; if it fails, see journalctl -u fl5g-agent"
        yield fail("agent", error, by_systemd if is_service else "start it with `fl5g-agent run`")
    yield from coordinator.findings(state_dir)


def _out_of_reach(state_dir: Path) -> Finding:
    detail = f"{state_dir} is missing, or closed to this user"
    return fail("permissions", detail, "for the service, use sudo; otherwise start `fl5g-agent run` there")
