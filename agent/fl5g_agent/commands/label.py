"""`fl5g-agent label`: label past flows by time and address, and list and withdraw labels."""

import argparse
import logging
import time
from collections import Counter
from typing import TYPE_CHECKING

import msgspec

from fl5g_agent.commands import add_class_flag, describe_effect
from fl5g_agent.incidents import allow
from fl5g_agent.store.times import FORMS, parse_range
from fl5g_shared.cli import command
from fl5g_shared.cli.actions import Actions, Report
from fl5g_shared.cli.display import Section, cell, format_time
from fl5g_shared.flows.schema import BENIGN, CLASSES
from fl5g_shared.net import parse_subnet
from fl5g_shared.rules.allow import describe_rule
from fl5g_shared.service import state

if TYPE_CHECKING:
    from fl5g_agent.store.labels import Label
    from fl5g_agent.store.windows import Progress

LISTED = (
    "label",
    "made",
    "action",
    "class",
    "covers",
    "matched",
    "kept",
    "overruled",
    "windows",
    "learnt",
    "allow rule",
    "note",
)
UNREVIEWED = "%d incidents in this period have not been reviewed; confirm any real one, to leave it out: %s"

log = logging.getLogger(__name__)


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("label", help="label past flows for training; list and withdraw labels")
    actions = Actions(parser, "agent")
    ranged = actions.add_report("range", "give a class to one address's flows in a time range", label_flows)
    add_class_flag(ranged, None, required=True)
    ranged.add_argument(
        "--all-flows", action="store_true", help="train the flow model even on flows that it calls Benign"
    )
    ranged.set_defaults(action="range")
    normal = actions.add_report(
        "normal", "declare a period normal, so that its flows are Benign", label_flows
    )
    normal.set_defaults(action="normal", class_name=CLASSES[BENIGN], all_flows=False)
    for action in ranged, normal:
        _add_selection(action, needs_address=action is ranged)
    actions.add_report("list", "list the active labels, with those on incidents", list_labels)
    withdrawing = actions.add_report(
        "withdraw", "take back a label, with its flows, windows and rule", withdraw
    )
    withdrawing.add_argument("number", metavar="NUMBER", type=int, help="as `label list` prints it")


def _add_selection(parser: argparse.ArgumentParser, needs_address: bool) -> None:
    parser.epilog = f"A TIME is one such as {FORMS}. Without an offset it is in this host's zone."
    parser.add_argument("--from", dest="start", metavar="TIME", required=True)
    parser.add_argument(
        "--to",
        dest="end",
        metavar="TIME",
        default="now",
        help="a time of day is on the day of --from (default: now)",
    )
    for flag, required, meaning in (
        ("--address", needs_address, "an address or subnet at either end of the flow; may be repeated"),
        ("--peer", False, "an address or subnet at its other end; may be repeated"),
    ):
        parser.add_argument(flag, action="append", default=[], type=_subnet, required=required, help=meaning)
    parser.add_argument("--origin", help="only flows from this sensor or replay")
    parser.add_argument("--note", default="", help="why, for whoever reads the list")
    parser.add_argument("--dry-run", action="store_true", help="say what would be learnt, and label nothing")


def _subnet(text: str) -> str:
    try:
        parse_subnet(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def label_flows(args: argparse.Namespace) -> Report:
    from fl5g_agent.models import class_named
    from fl5g_agent.store import labelling
    from fl5g_agent.store.labels import Action, Label, Selection

    now = time.time()
    start, end = parse_range(args.start, args.end, now)
    period = f"from {format_time(start)} to {format_time(end)}"
    selection = Selection(start, end, tuple(args.address), tuple(args.peer), args.origin)
    with state.as_owner(args.state_dir):
        name = class_named(args.class_name, args.state_dir)
        draft = Label(
            made=now, action=Action(args.action), class_name=name, selection=selection, note=args.note
        )
        label, matches = labelling.label_flows(args.state_dir, draft, args.dry_run, args.all_flows)
        effect = labelling.effect_of(args.state_dir, label, matches if args.dry_run else None)
        unreviewed = labelling.incidents_during(args.state_dir, selection)
    if unreviewed and label.action == Action.NORMAL:
        log.warning(UNREVIEWED, len(unreviewed), " ".join(unreviewed[:10]))
    verdicts, origins = dict(matches.verdicts.most_common()), dict(matches.origins.most_common())
    outcome = f"Label {label.id}: {len(matches.sample):,} of them enter the buffer as {label.class_name}."
    remarks = describe_effect(effect)
    if not label.trains:
        remarks.append("A class of your own is learnt by the host model alone.")
    elif matches.left_out:
        remarks.append(
            f"{matches.left_out:,} flows look benign one by one, so they do not train the flow model."
        )
    lines = [
        f"Matched {label.matched:,} flows {period}.",
        f"  origins:  {cell(origins)}",
        f"  verdicts: {cell(verdicts)}",
        *([*remarks, "Nothing was labelled."] if args.dry_run else [outcome, *remarks]),
    ]
    data = {**msgspec.to_builtins(label), "verdicts": verdicts, "origins": origins, **effect.as_json()}
    data["benign_looking"] = matches.left_out
    return Report(data, "\n".join(lines))


def list_labels(args: argparse.Namespace) -> Report:
    from fl5g_agent.models import ModelStore
    from fl5g_agent.store.buffer import conflicts, read_labels
    from fl5g_agent.store.windows import Progress, progress

    with state.as_owner(args.state_dir):
        labelled = read_labels(args.state_dir)
        if not labelled:
            return Report([], "There are no labels.")
        found = progress(args.state_dir, ModelStore(args.state_dir).in_use()[1].host.parameters)
    taught = {
        label: found.get(label, Progress(0, 0)) for label in labelled
    }  # one may just have been withdrawn
    overruled: Counter[Label] = Counter()
    for (loser, _), flows in conflicts(labelled).items():
        overruled[loser] += flows
    data = [
        {**msgspec.to_builtins(label), "kept": len(sample), "overruled": overruled[label]}
        | {"windows": taught[label].windows, "right": taught[label].right, "learnt": taught[label].learnt}
        for label, sample in labelled.items()
    ]
    rows = (_row(label, len(sample), overruled[label], taught[label]) for label, sample in labelled.items())
    return Report(data, tables=[Section("Labels", rows, LISTED)])


def _row(label: "Label", kept: int, overruled: int, taught: "Progress") -> tuple[object, ...]:
    selection = label.selection
    period = f"{format_time(selection.start)} to {format_time(selection.end)}"
    covers = " ".join([period, *selection.addresses, *selection.peers, selection.origin or ""]).strip()
    what = label.action, label.class_name, f"incident {label.incident}" if label.incident else covers
    counts = label.matched, kept, overruled, taught.windows, taught.learnt
    return label.id, format_time(label.made), *what, *counts, label.allow_rule, label.note


def withdraw(args: argparse.Namespace) -> Report:
    from fl5g_agent.store import labelling

    with state.as_owner(args.state_dir):
        label, rule_removed = labelling.withdraw(args.state_dir, args.number)
        rules = {rule.id: rule for rule in allow.load_rules(args.state_dir)} if label.allow_rule else {}
    lines = [f"Label {label.id}, which matched {label.matched:,} flows, is withdrawn."]
    if label.allow_rule in rules:
        needed = f"Allow rule {label.allow_rule} stays, as another label needs it."
        lines.append(f"{needed} {describe_rule(rules[label.allow_rule])}")
    elif label.allow_rule:
        lines.append(f"Allow rule {label.allow_rule} {'is removed' if rule_removed else 'was already gone'}.")
    return Report({**msgspec.to_builtins(label), "allow_rule_removed": rule_removed}, "\n".join(lines))
