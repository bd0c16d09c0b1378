"""`fl5g-agent rules`: check and list the detection rules, and run an operator's examples."""

import argparse
from pathlib import Path

import msgspec

from fl5g_agent.commands import add_config_flag, add_rules_flag
from fl5g_shared.cli import command
from fl5g_shared.cli.actions import Report
from fl5g_shared.cli.display import Section, printable
from fl5g_shared.errors import ConfigError

LISTED = ("name", "enabled", "kind", "class", "firm", "when")


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("rules", help="check and list the detection rules, and run your examples")
    add_config_flag(parser)
    add_rules_flag(parser)
    command.add_gtpu_port_flag(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON list of the rules")
    parser.set_defaults(handler=rules)


def rules(args: argparse.Namespace) -> None:
    from fl5g_agent.detection.rules import RuleSet
    from fl5g_agent.offline import engine_after
    from fl5g_agent.settings import AgentSettings
    from fl5g_shared.cli import config

    settings = config.load(AgentSettings, args.config, {"incidents.rules": args.rules})
    listed, examples = [], []
    for rule in RuleSet(settings.incidents).rules:
        results = []
        for key, names in ("matches", rule.matches), ("ignores", rule.ignores):
            for name in names:
                if rule.enabled and Path(name).is_absolute():  # the others are generated scenarios
                    engine = engine_after([name], settings, args.gtpu_ports, only=rule.name)
                    passed = bool(engine.status()["opened"]) == (key == "matches")
                    results.append({"file": name, "expected": key, "passed": passed})
        examples += [(rule.name, each["expected"], each["file"], each["passed"]) for each in results]
        listed.append(msgspec.to_builtins(rule) | {"when": " ".join(rule.when.split()), "examples": results})
    tables = [
        Section("Rules", ([each[key] for key in LISTED] for each in listed), LISTED),
        Section("Examples", examples, ("rule", "expected", "file", "passed")),
    ]
    Report(listed, tables=tables).show(args.json)
    if failed := [f"{name} {key} {file}" for name, key, file, passed in examples if not passed]:
        raise ConfigError(printable(f"these examples do not hold: {'; '.join(failed)}"))
