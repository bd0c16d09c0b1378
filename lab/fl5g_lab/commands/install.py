"""`fl5g install`: systemd services for the environment that this command runs in."""

import argparse
import importlib.util
import os
from pathlib import Path

from fl5g_lab import install
from fl5g_shared.cli import command
from fl5g_shared.errors import ConfigError


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("install", help="install systemd services, their users and configuration")
    add = parser.add_argument
    add("roles", metavar="ROLE", nargs="+", choices=install.ROLES, help=", ".join(install.ROLES))
    add("--interface", metavar="NAME", help="the link to watch, for a new sensor.toml")
    add("--port", type=int, help="the coordinator's port for stations (8443 until it is first given)")
    add("--root", metavar="DIR", type=Path, help="only write the files, under DIR")
    add("--environment", metavar="DIR", type=Path, help="the virtual environment to run (default: this one)")
    parser.set_defaults(handler=_install)


def _install(args: argparse.Namespace) -> None:
    roles, root = list(dict.fromkeys(args.roles)), args.root or Path("/")
    _check_flags(args, root)
    scripts = install.usable_scripts(args.environment, root)
    if not args.root:
        install.require_tools(roles)
    os.umask(0o022)
    for role in roles:
        for line in install.install(role, root, scripts, interface=args.interface, port=args.port):
            print(line)
    for line in install.link_commands(root, scripts):
        print(line)
    if not args.root:
        install.activate(roles)
    if "coordinator" in roles:
        print("A new coordinator needs: sudo fl5g-coordinator init --address HOST:PORT")
    units = " ".join(f"fl5g-{role}" for role in roles)
    print(f"Start with: sudo systemctl enable --now {units}")
    print(f"After an upgrade: sudo systemctl restart {units}")


def _check_flags(args: argparse.Namespace, root: Path) -> None:
    for flag, role in ("interface", "sensor"), ("port", "coordinator"):
        if getattr(args, flag) is not None and role not in args.roles:
            raise ConfigError(f"--{flag} is for the {role}, which is not among the roles")
    if args.port is not None and not 0 < args.port < 2**16:
        raise ConfigError(f"--port is from 1 to 65535, and not {args.port}")
    if "sensor" in args.roles and not args.interface and not install.config_file("sensor", root).exists():
        raise ConfigError("a new sensor needs --interface NAME; `ip -brief link` lists the names")
    if "coordinator" in args.roles and not args.environment and importlib.util.find_spec("flwr") is None:
        raise ConfigError(f"a coordinator runs Flower, and {command.NEEDS_TRAIN}")
