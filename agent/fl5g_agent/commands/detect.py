"""`fl5g-agent detect`: the same detection on files."""

import argparse
import signal
from pathlib import Path

from fl5g_agent.commands import (
    add_config_flag,
    add_rules_flag,
    add_rules_only_flag,
    add_subscriber_net_flag,
    detection_flags,
)
from fl5g_shared.cli import command


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser(
        "detect", help="find attacks in files: alerts on stdout, a summary on stderr"
    )
    parser.add_argument("files", metavar="FILE", nargs="+", help=command.FLOW_FILES)
    parser.add_argument("--model", type=Path, help="an .onnx file from fl5g (default: the shipped one)")
    parser.add_argument("--verdicts", metavar="CSV", type=Path, help="write each flow's verdict there")
    parser.add_argument("--allow", metavar="TOML", type=Path, help="allow rules, as from `allow export`")
    command.add_gtpu_port_flag(parser)
    command.add_label_map_flag(parser)
    add_config_flag(parser)
    add_rules_flag(parser)
    add_rules_only_flag(parser)
    add_subscriber_net_flag(parser)
    parser.set_defaults(handler=detect)


def detect(args: argparse.Namespace) -> None:
    from fl5g_agent.offline import detect_in_files
    from fl5g_agent.settings import AgentSettings
    from fl5g_shared.cli import config
    from fl5g_shared.rules.allow import read_rules

    settings = config.load(AgentSettings, args.config, {**detection_flags(args), "model": args.model})
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that open incidents get their close
    detect_in_files(
        args.files,
        settings,
        read_rules(args.allow) if args.allow else (),
        args.verdicts,
        args.gtpu_ports,
        args.label_map,
    )
