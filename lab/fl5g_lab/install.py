"""Which file goes where. Ours go under /usr/local and are replaced; /etc is the operator's and is not."""

import json
import os
import re
import stat
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from fl5g_shared.errors import ConfigError, StateError
from fl5g_shared.files import write_atomically

ROLES = ("agent", "sensor", "coordinator")
COMMANDS = ("fl5g", "fl5g-agent", "fl5g-coordinator", "fl5g-replay", "fl5g-sensor")
USUAL_SCRIPTS = "/opt/fl5g/bin"

UNITS = Path("usr/local/lib/systemd/system")
SHARE = Path("usr/local/share/fl5g")
PORT_DROP_IN = Path("etc/systemd/system/fl5g-coordinator.socket.d/fl5g-port.conf")

_IN_WHEEL = Path(__file__).parent / "systemd"
SOURCE = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[2] / "systemd"


def config_file(role: str, root: Path) -> Path:
    return root / "etc/fl5g" / f"{role}.toml"


def install(
    role: str, root: Path, scripts: Path, *, interface: str | None, port: int | None
) -> Iterator[str]:
    """Write a role's files, and give a line for each."""
    for name, place in _places(role).items():
        text = (SOURCE / name).read_text().replace(f"PATH={USUAL_SCRIPTS}:", f"PATH={scripts}:")
        yield _write(root / place, text)
    if role == "coordinator" and port:
        yield _write(root / PORT_DROP_IN, f"[Socket]\nListenStream=\nListenStream={port}\n")
    config = config_file(role, root)
    if config.exists() or config.is_symlink():
        unused = "; --interface is not applied" if role == "sensor" and interface else ""
        yield f"kept {config}{unused}"
    else:
        example = (SOURCE / config.name).read_text()
        quoted = json.dumps(interface, ensure_ascii=False)
        yield _write(config, example.replace('interface = ""', f"interface = {quoted}"), 0o640)


def link_commands(root: Path, scripts: Path) -> Iterator[str]:
    """Put the commands on the PATH that sudo uses."""
    folder = root / "usr/local/bin"
    folder.mkdir(parents=True, exist_ok=True)
    for name in COMMANDS:
        link = folder / name
        if link.is_symlink() and link != scripts / name:
            link.unlink()
        if link.exists():
            yield f"kept {link}"
        else:
            link.symlink_to(scripts / name)
            yield f"linked {link}"


def _places(role: str) -> dict[str, Path]:
    service = f"fl5g-{role}"
    places = {
        f"{service}.service": UNITS / f"{service}.service",
        f"{service}.sysusers": Path(f"usr/local/lib/sysusers.d/{service}.conf"),
        f"{service}.tmpfiles": Path(f"usr/local/lib/tmpfiles.d/{service}.conf"),
        "fl5g.rules.yml": SHARE / "fl5g.rules.yml",
    }
    places |= {socket.name: UNITS / socket.name for socket in sorted(SOURCE.glob(f"{service}*.socket"))}
    if role == "agent":
        places["fl5g-agent.nft"] = SHARE / "fl5g-agent.nft"
        places["fl5g-agent.nftables.conf"] = UNITS / "nftables.service.d/fl5g-agent.conf"
    return places


def _write(path: Path, text: str, mode: int = 0o644) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text.encode(), mode)
    return f"wrote {path}"


# MERGED fl5g_lab.installing.environment:
# Whether a service, under its own user and in its sandbox, can run a Python environment.


HIDDEN = ("/root", "/home", "/run/user", "/tmp", "/var/tmp")  # by ProtectHome and PrivateTmp
FIX = (
    "Make an environment with `sudo /usr/bin/python3 -m venv /opt/fl5g` under umask 022, install fl5g in it, "
    "and run its `fl5g install`, or name it with --environment"
)


def usable_scripts(named: Path | None, root: Path) -> Path:
    """The folder of commands in the named environment, or else in the one that is running."""
    scripts = named.absolute() / "bin" if named else Path(sysconfig.get_path("scripts"))
    if not re.fullmatch(r"[\w./+@-]+", str(scripts), re.ASCII):
        raise ConfigError(f"a unit cannot name {scripts}: use only letters, digits and ./_+@-. {FIX}")
    if named and root == Path("/") and not (scripts / "fl5g-agent").is_file():
        raise ConfigError(f"fl5g is not installed in {named}")
    needed = [scripts / "fl5g-agent", scripts / "python3"]
    if not named:  # the interpreter and, in an editable install, the source may each be somewhere else
        needed += [Path(sys.base_prefix), Path(__file__)]
    for path in needed:
        if why := obstacle(path) or obstacle(path.resolve()):
            raise ConfigError(f"the services could not use {path}: {why}. {FIX}")
    return scripts


def obstacle(path: Path) -> str:
    for folder in HIDDEN:
        if path.is_relative_to(folder):
            return f"their sandbox hides {folder}"
    for step in (*reversed(path.parents), path):
        if step.exists() and not step.stat().st_mode & (stat.S_IXOTH if step.is_dir() else stat.S_IROTH):
            return f"{step} is closed to other users"
    return ""


# MERGED fl5g_lab.installing.host:
# The steps that change a running host: its users, its folders and systemd's view of the units.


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
