"""The steps that change a running host: its users, its folders and systemd's view of the units."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from fl5g_shared.errors import ConfigError, StateError


def require_tools(roles: Sequence[str]) -> None:
    from fl5g_shared.capture import argus

    if os.geteuid() != 0:
        raise ConfigError("installing services takes root: use sudo, or --root DIR to see the files")
    if not Path("/run/systemd/system").is_dir():
        raise ConfigError("systemd is not running on this host; --root / writes the files for its next boot")
    if "agent" in roles and not Path("/usr/sbin/nft").exists():
        raise ConfigError("the agent's firewall rule needs nft: apt install nftables")
    if "sensor" in roles:
        argus.locate("argus")
        argus.locate("ra")


def activate(roles: Sequence[str]) -> None:
    names = [f"fl5g-{role}.conf" for role in roles]
    for step in (
        ["systemd-sysusers", *names],
        ["systemd-tmpfiles", "--create", *names],
        ["systemctl", "daemon-reload"],
    ):
        if subprocess.run(step).returncode:
            raise StateError(f"`{' '.join(step)}` failed; mend what it says and install again")
