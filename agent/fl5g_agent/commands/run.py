"""`fl5g-agent run`: the service."""

import argparse
import functools
from pathlib import Path

from fl5g_agent.commands import add_config_flag
from fl5g_shared.process import command, state


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("run", help="classify the flows that arrive over ZeroMQ, and alert")
    add_config_flag(parser)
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
    from fl5g_shared.process import config

    flags = {key: getattr(args, key) for key in ("listen", "publish", "metrics", "model")}
    if args.alerts == Path("-"):
        flags["outputs.stdout"] = True
    elif args.alerts:
        flags["outputs.file.path"] = args.alerts.absolute()
    flags["federation.runtime_host"] = args.runtime_host
    read_settings = functools.partial(config.load, AgentSettings, args.config, flags)
    settings = read_settings()
    if args.check:
        _try_out(settings.model, settings.listen, settings.publish)
    else:
        from fl5g_agent.service import serve

        state.become_owner(args.state_dir)
        serve(args.state_dir, read_settings)


def _try_out(model: Path | None, *endpoints: str | None) -> None:
    """Fail on what would stop the next start, without taking anything from an agent that runs."""
    from fl5g_shared import curve

    for endpoint in filter(None, endpoints):
        curve.is_local(endpoint)
    if model:
        from fl5g_shared.learning.model import load_live

        load_live(model)
