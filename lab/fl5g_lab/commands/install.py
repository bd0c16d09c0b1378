"""`fl5g install`: systemd services for a Python environment.

Our files go under /usr/local and are replaced. Those in /etc are the operator's, and are kept.
"""

import argparse
import importlib.util
import json
import os
import re
import stat
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fl5g_replay.sensor.settings import SensorSettings
from fl5g_shared.cli import command
from fl5g_shared.cli.config import load
from fl5g_shared.errors import ConfigError, StateError
from fl5g_shared.files import write_atomically

ROLES = ("agent", "sensor", "coordinator")
COMMANDS = ("fl5g", "fl5g-agent", "fl5g-coordinator", "fl5g-replay", "fl5g-sensor")
SENSOR_SOURCES = ("interface", "follow", "netflow")
USUAL_SCRIPTS = "/opt/fl5g/bin"

UNITS = Path("usr/local/lib/systemd/system")
SHARE = Path("usr/local/share/fl5g")
PORT_DROP_IN = Path("etc/systemd/system/fl5g-coordinator.socket.d/fl5g-port.conf")
HIDDEN = ("/root", "/home", "/run/user", "/tmp", "/var/tmp")  # by ProtectHome and PrivateTmp
FIX = (
    "Make an environment with `sudo /usr/bin/python3 -m venv /opt/fl5g` under umask 022, install fl5g in it, "
    "and run its `fl5g install`, or name it with --environment"
)

_IN_WHEEL = Path(__file__).parents[1] / "systemd"
SOURCE = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[3] / "systemd"


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("install", help="install systemd services, their users and configuration")
    add = parser.add_argument
    add("roles", metavar="ROLE", nargs="+", choices=ROLES, help=", ".join(ROLES))
    source = parser.add_mutually_exclusive_group().add_argument
    source("--interface", metavar="NAME", help="the link to watch, for a new sensor.toml")
    source("--follow", metavar="FILE", type=os.path.abspath, help="or a growing conn.log or eve.json")
    source("--netflow", metavar="HOST:PORT", help="or the UDP port for NetFlow and IPFIX")
    add(
        "--exporter",
        metavar="ADDRESS",
        action="append",
        help="an address or subnet that may send NetFlow; may be repeated",
    )
    add("--port", type=int, help="the coordinator's port for stations (8443 until it is first given)")
    add("--root", metavar="DIR", type=Path, help="only write the files, under DIR")
    add("--environment", metavar="DIR", type=Path, help="the virtual environment to run (default: this one)")
    parser.set_defaults(handler=_install)


def _install(args: argparse.Namespace) -> None:
    roles, root = list(dict.fromkeys(args.roles)), args.root or Path("/")
    _check_flags(args, root)
    scripts = usable_scripts(args.environment, root)
    if not args.root:
        require_tools(roles)
    os.umask(0o022)
    for role in roles:
        for line in write_role(role, root, scripts, sensor=_sensor_keys(args), port=args.port):
            print(line)
    for line in link_commands(root, scripts):
        print(line)
    if not args.root:
        activate(roles)
    if "coordinator" in roles:
        print("A new coordinator needs: sudo fl5g-coordinator init --address HOST:PORT")
    units = " ".join(f"fl5g-{role}" for role in roles)
    print(f"Start with: sudo systemctl enable --now {units}")
    print(f"After an upgrade: sudo systemctl restart {units}")


def _check_flags(args: argparse.Namespace, root: Path) -> None:
    for flag, role in (
        dict.fromkeys((*SENSOR_SOURCES, "exporter"), "sensor") | {"port": "coordinator"}
    ).items():
        if getattr(args, flag) is not None and role not in args.roles:
            raise ConfigError(f"--{flag} is for the {role}, which is not among the roles")
    if args.port is not None and not 0 < args.port < 2**16:
        raise ConfigError(f"--port is from 1 to 65535, and not {args.port}")
    if keys := _sensor_keys(args):
        _check_sensor(keys)
    elif "sensor" in args.roles and not config_file("sensor", root).exists():
        raise ConfigError(
            "a new sensor needs --interface NAME (`ip -brief link` lists the names), "
            "--follow FILE or --netflow HOST:PORT"
        )
    if "coordinator" in args.roles and not args.environment and importlib.util.find_spec("flwr") is None:
        raise ConfigError(f"a coordinator runs Flower, and {command.NEEDS_TRAIN}")


def _sensor_keys(args: argparse.Namespace) -> dict[str, Any]:
    keys = {name: getattr(args, name) for name in SENSOR_SOURCES} | {"exporters": args.exporter}
    return {name: value for name, value in keys.items() if value}


def _check_sensor(keys: Mapping[str, Any]) -> None:
    settings = load(SensorSettings, None, dict(keys))
    if settings.netflow and not settings.exporters:
        raise ConfigError("--netflow needs the routers that may send: --exporter ADDRESS")
    for folder in HIDDEN:
        if Path(settings.follow).is_relative_to(folder):
            raise ConfigError(f"the sensor could not read {settings.follow}: its sandbox hides {folder}")


def config_file(role: str, root: Path) -> Path:
    return root / "etc/fl5g" / f"{role}.toml"


def write_role(
    role: str, root: Path, scripts: Path, *, sensor: Mapping[str, Any], port: int | None
) -> Iterator[str]:
    """Write a role's files, and give a line for each."""
    for name, place in _places(role).items():
        text = (SOURCE / name).read_text().replace(f"PATH={USUAL_SCRIPTS}:", f"PATH={scripts}:")
        yield _write(root / place, text)
    if role == "coordinator" and port:
        yield _write(root / PORT_DROP_IN, f"[Socket]\nListenStream=\nListenStream={port}\n")
    config = config_file(role, root)
    if config.exists() or config.is_symlink():
        unused = f"; --{next(iter(sensor))} is not applied" if role == "sensor" and sensor else ""
        yield f"kept {config}{unused}"
    else:
        example = (SOURCE / config.name).read_text()
        lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in sensor.items())
        yield _write(config, example.replace('interface = ""', "\n".join(lines)), 0o640)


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
        "fl5g.grafana.json": SHARE / "fl5g.grafana.json",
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
        if why := why_unreadable(path) or why_unreadable(path.resolve()):
            raise ConfigError(f"the services could not use {path}: {why}. {FIX}")
    return scripts


def why_unreadable(path: Path) -> str:
    """Why a service, under its own user and in its sandbox, could not read this. Empty if it could."""
    for folder in HIDDEN:
        if path.is_relative_to(folder):
            return f"their sandbox hides {folder}"
    for step in (*reversed(path.parents), path):
        if step.exists() and not step.stat().st_mode & (stat.S_IXOTH if step.is_dir() else stat.S_IROTH):
            return f"{step} is closed to other users"
    return ""


def require_tools(roles: Sequence[str]) -> None:
    if os.geteuid() != 0:
        raise ConfigError("installing services takes root: use sudo, or --root DIR to see the files")
    if not Path("/run/systemd/system").is_dir():
        raise ConfigError("systemd is not running on this host; --root / writes the files for its next boot")
    if "agent" in roles and not Path("/usr/sbin/nft").exists():
        raise ConfigError("the agent's firewall rule needs nft: apt install nftables")


def activate(roles: Sequence[str]) -> None:
    names = [f"fl5g-{role}.conf" for role in roles]
    for step in (
        ["systemd-sysusers", *names],
        ["systemd-tmpfiles", "--create", *names],
        ["systemctl", "daemon-reload"],
    ):
        if subprocess.run(step).returncode:
            raise StateError(f"`{' '.join(step)}` failed; fix what it says and install again")
