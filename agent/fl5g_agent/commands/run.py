"""`fl5g-agent run`: the service."""

import argparse
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from fl5g_agent.commands import (
    add_config_flag,
    add_rules_flag,
    add_rules_only_flag,
    add_subscriber_net_flag,
    detection_flags,
)
from fl5g_shared.cli import command
from fl5g_shared.errors import ConfigError
from fl5g_shared.service import state

if TYPE_CHECKING:
    from fl5g_agent.settings import AgentSettings


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("run", help="classify the flows that arrive over ZeroMQ, and alert")
    add_config_flag(parser)
    add_rules_flag(parser)
    add_rules_only_flag(parser)
    add_subscriber_net_flag(parser)
    state.add_state_dir_flag(parser, "agent")
    parser.add_argument("--listen", metavar="ENDPOINT", help="for flows (default: ipc://DIR/flows.sock)")
    parser.add_argument(
        "--publish", metavar="ENDPOINT", help="for alerts and verdicts (ipc://DIR/publish.sock)"
    )
    parser.add_argument("--metrics", metavar="HOST:PORT", help="for Prometheus; '' for none (127.0.0.1:9465)")
    parser.add_argument("--model", type=Path, help="to use until a federation delivers one (the shipped one)")
    parser.add_argument("--alerts", metavar="FILE", type=Path, help="write alerts there in place of stdout")
    parser.add_argument("--runtime-host", metavar="ADDRESS", help="loopback, for the SuperNode (127.0.0.1)")
    parser.add_argument("--check", action="store_true", help="only check the configuration")
    parser.set_defaults(handler=run)


def run(args: argparse.Namespace) -> None:
    from fl5g_agent.settings import AgentSettings
    from fl5g_shared.cli import config

    flags = {key: getattr(args, key) for key in ("listen", "publish", "metrics", "model")}
    if args.alerts == Path("-"):
        flags["outputs.stdout"] = True
    elif args.alerts:
        flags["outputs.file.path"] = args.alerts.absolute()
    flags["federation.runtime_host"] = args.runtime_host
    flags |= detection_flags(args)
    read_settings = functools.partial(config.load, AgentSettings, args.config, flags)
    settings = read_settings()
    if args.check:
        _check(settings, args.state_dir)
    else:
        from fl5g_agent.service import serve

        state.become_owner(args.state_dir)
        serve(args.state_dir, read_settings)


def _check(settings: "AgentSettings", state_dir: Path) -> None:
    """Fail on what would stop the next start or its alerts, and take nothing from an agent that runs."""
    from fl5g_agent.transport import binding

    if settings.listen and settings.listen == settings.publish and not settings.listen.endswith((":*", ":0")):
        raise ConfigError(f"`listen` and `publish` are both {settings.listen}")
    for key, endpoint in ("listen", settings.listen), ("publish", settings.publish):
        try:
            if endpoint:
                binding.check(endpoint, state_dir)
        except ConfigError as error:
            raise ConfigError(f"`{key}`: {error}") from error
    if settings.outputs.file:
        path = state_dir / settings.outputs.file.path
        try:
            with state.as_owner(state_dir):
                if not path.exists():
                    binding.check_folder(path.parent, state_dir)
                elif path.is_dir() or not os.access(path, os.W_OK, effective_ids=True):
                    raise OSError("it is a folder, or the agent's user may not write to it")
        except OSError as error:
            raise ConfigError(f"`outputs.file.path` (--alerts): cannot write {path}: {error}") from error
    if settings.incidents.rules:
        from fl5g_agent.detection.rules import RuleSet

        with state.as_owner(state_dir):
            RuleSet(settings.incidents)
    if settings.model:
        from fl5g_shared.model.model import load_live

        load_live(settings.model)
