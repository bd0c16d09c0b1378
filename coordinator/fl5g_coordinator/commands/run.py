"""`fl5g-coordinator run`: serve the stations, and train when there are new labels."""

import argparse
from pathlib import Path

from fl5g_coordinator.settings import (
    DEFAULT_CONSOLE,
    STRATEGY_CHOICES,
    CoordinatorSettings,
    check_certificate,
    check_strategy,
)
from fl5g_shared.cli import command, config
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("run", help="serve the stations, and train when there are new labels")
    parser.add_argument("--config", metavar="TOML", type=Path, help="a configuration file; flags override it")
    state.add_state_dir_flag(parser, "coordinator")
    parser.add_argument("--interval", help="how long new labels wait for a run (default: 15m)")
    parser.add_argument("--strategy", help=f"how updates are combined: {STRATEGY_CHOICES} (default: fedavg)")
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

    def load_settings(with_strategy: bool = True) -> CoordinatorSettings:
        settings = config.load(CoordinatorSettings, args.config, flags)
        if with_strategy:
            check_strategy(settings.learning)
        return settings

    settings = load_settings(args.check)  # the service loads them again, as the user that it runs as
    if settings.console and settings.console_certificate:
        check_certificate(settings.console_certificate, settings.console_key)
    if not args.check:
        from fl5g_coordinator.service import Service

        state.become_owner(args.state_dir)
        Service(args.state_dir, load_settings).run()
