"""`fl5g-agent rules`: check and list the detection rules, and run an operator's examples."""

import argparse
from pathlib import Path

import msgspec

from fl5g_agent.commands import add_config_flag, add_rules_flag
from fl5g_shared.cli import command
from fl5g_shared.cli.actions import Report
from fl5g_shared.cli.display import Section, printable
from fl5g_shared.errors import ConfigError
from fl5g_shared.service import state

LISTED = ("name", "enabled", "kind", "class", "firm", "from", "when")


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("rules", help="check and list the detection rules, and run your examples")
    parser.add_argument("action", nargs="?", choices=["list"], help="the default")
    state.add_state_dir_flag(parser, "agent")
    add_config_flag(parser)
    add_rules_flag(parser)
    command.add_gtpu_port_flag(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON list of the rules")
    parser.set_defaults(handler=rules)


def rules(args: argparse.Namespace) -> None:
    from fl5g_agent.detection.rules import RuleSet
    from fl5g_agent.federation import policy
    from fl5g_agent.offline import engine_after
    from fl5g_agent.settings import AgentSettings
    from fl5g_shared.cli import config
    from fl5g_shared.rules.layers import shipped_layer

    settings = config.load(AgentSettings, args.config, {"incidents.rules": args.rules})
    listed, examples = [], []
    central = policy.in_force_or_none(args.state_dir).layers if settings.federation.accept_policy else ()
    in_force = RuleSet(settings.incidents, central=central)
    layers = {"shipped": [shipped_layer()], "fleet": central, "station": in_force.own}
    for rule in in_force.rules:
        results = []
        for key, names in ("matches", rule.matches), ("ignores", rule.ignores):
            for name in names:
                if rule.enabled and Path(name).is_absolute():  # the others are generated scenarios
                    engine = engine_after([name], settings, args.gtpu_ports, rule.name, central)
                    passed = bool(engine.status()["opened"]) == (key == "matches")
                    results.append({"file": name, "expected": key, "passed": passed})
        examples += [(rule.name, each["expected"], each["file"], each["passed"]) for each in results]
        sources = [key for key, some in layers.items() if any(rule.name in layer.entries for layer in some)]
        when = " ".join(rule.when.split())
        listed.append(msgspec.to_builtins(rule) | {"when": when, "from": sources, "examples": results})
    tables = [
        Section("Rules", ([each[key] for key in LISTED] for each in listed), LISTED),
        Section("Examples", examples, ("rule", "expected", "file", "passed")),
    ]
    known = {rule.name for rule in in_force.rules}
    unused = sorted(name for layer in in_force.own for name in layer.optional - known)
    note = f"The fleet has no rule for these entries to change: {', '.join(unused)}" if unused else ""
    Report(listed, printable(note), tables).show(args.json)
    if failed := [f"{name} {key} {file}" for name, key, file, passed in examples if not passed]:
        raise ConfigError(printable(f"these examples do not hold: {'; '.join(failed)}"))
