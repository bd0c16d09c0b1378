"""`fl5g-coordinator run`: serve the stations, and train when there are new labels."""

import argparse
import functools
from pathlib import Path

from fl5g_coordinator.settings import DEFAULT_CONSOLE, STRATEGIES, CoordinatorSettings, check_certificate
from fl5g_shared.cli import command, config
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("run", help="serve the stations, and train when there are new labels")
    parser.add_argument("--config", metavar="TOML", type=Path, help="a configuration file; flags override it")
    state.add_state_dir_flag(parser, "coordinator")
    parser.add_argument("--interval", help="how long new labels wait for a run (default: 15m)")
    parser.add_argument("--strategy", choices=STRATEGIES, help="how updates are combined (default: fedavg)")
    parser.add_argument(
        "--metrics", metavar="HOST:PORT", help='where Prometheus can scrape, or "" for nowhere'
    )
    parser.add_argument(
        "--console", metavar="HOST:PORT", help=f'the web console, or "" for none (default: {DEFAULT_CONSOLE})'
    )
    parser.add_argument("--check", action="store_true", help="only check the configuration")
    parser.set_defaults(handler=run)


def run(args: argparse.Namespace) -> None:
    flags = {"interval": args.interval, "metrics": args.metrics, "learning.strategy": args.strategy}
    flags["console"] = args.console
    load_settings = functools.partial(config.load, CoordinatorSettings, args.config, flags)
    settings = load_settings()
    if settings.console and settings.console_certificate:
        check_certificate(settings.console_certificate, settings.console_key)
    if not args.check:
        from fl5g_coordinator.service import Service

        state.become_owner(args.state_dir)
        Service(args.state_dir, load_settings).run()
