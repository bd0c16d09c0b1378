"""`fl5g-agent explain`: a host's counters, and each rule's distance from firing."""

import argparse
import ipaddress

from fl5g_agent.commands import (
    add_config_flag,
    add_rules_flag,
    add_rules_only_flag,
    add_subscriber_net_flag,
    detection_flags,
)
from fl5g_shared.cli import command
from fl5g_shared.cli.actions import Report
from fl5g_shared.cli.display import Section
from fl5g_shared.errors import ConfigError
from fl5g_shared.net import parse_subnet
from fl5g_shared.service import state, status_socket

COLUMNS = {
    "incidents": ("id", "attack", "rule", "role", "flows"),
    "rules": ("rule", "reached", "counter", "value", "limit", "role", "unmet"),
    "counters": ("counter", "value", "role", "flow"),
}


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser(
        "explain", help="show a host's counters, and how near each rule is to firing"
    )
    parser.add_argument("address", metavar="ADDRESS", help="an IPv4 or IPv6 address")
    parser.add_argument("files", metavar="FILE", nargs="*", help="as for detect (default: the running agent)")
    state.add_state_dir_flag(parser, "agent")
    add_config_flag(parser)
    add_rules_flag(parser)
    add_rules_only_flag(parser)
    add_subscriber_net_flag(parser)
    command.add_gtpu_port_flag(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(handler=explain)


def explain(args: argparse.Namespace) -> None:
    try:
        host = parse_subnet(str(ipaddress.ip_address(args.address)))[0]
    except ValueError as error:
        raise ConfigError(str(error)) from error
    if args.files:
        from fl5g_agent.detection.explain import explain
        from fl5g_agent.offline import engine_after
        from fl5g_agent.settings import AgentSettings
        from fl5g_shared.cli import config

        settings = config.load(AgentSettings, args.config, detection_flags(args))
        found = explain(engine_after(args.files, settings, args.gtpu_ports), host)
    elif args.rules:
        raise ConfigError("--rules needs files to read, as a running agent has its own rules")
    elif args.rules_only or args.subscriber_net:
        flag = "--rules-only" if args.rules_only else "--subscriber-net"
        raise ConfigError(f"{flag} needs files to read, as a running agent has its own settings")
    else:
        found = status_socket.put_question(args.state_dir, "agent", f"explain {host}")
    near = [{**each, "reached": f"{each['share']:.0%}"} for each in found["rules"] if each["value"]]
    rows = {**found, "rules": near}
    tables = [
        Section(name.title(), [[each[key] for key in columns] for each in rows[name]], columns)
        for name, columns in COLUMNS.items()
    ]
    notes = ["Flows of an open incident go to it, and no longer to counters."] if found["incidents"] else []
    notes.append(f"{'Other' if near else 'All'} rules are at 0% for {host}.")
    Report(found, "\n".join(notes), tables).show(args.json)
