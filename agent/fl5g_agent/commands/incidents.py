"""`fl5g-agent incidents`: review incidents, and dismiss or confirm them."""

import argparse
import math
import time
from typing import TYPE_CHECKING, Any

import msgspec

from fl5g_agent.commands import add_class_flag, describe_effect
from fl5g_agent.store.times import FORMS, parse_time
from fl5g_shared.cli import command
from fl5g_shared.cli.actions import Actions, Report
from fl5g_shared.cli.display import Section, format_time
from fl5g_shared.errors import StateError
from fl5g_shared.rules.allow import describe_rule, rule_lifetime
from fl5g_shared.service import state, status_socket

if TYPE_CHECKING:
    from fl5g_agent.store.incidents import StoredIncident
    from fl5g_agent.store.labels import Label

LISTED = ("id", "opened", "state", "attack", "victim", "source", "flows", "basis", "judgement")
STALE = "Where the agent did not answer, an open incident has the figures of its last alert."
SUPPRESSED = ("rule", "source", "victim", "matches", "last")
RESPONSE = ("first", "phase", "times", "result", "output")
NOT_TRAINED = "they do not train the flow model, which judges each flow alone"


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser("incidents", help="list past incidents, and dismiss or confirm them")
    actions = Actions(parser, "agent")
    listing = actions.add_report("list", "list incidents, the newest last", list_incidents)
    listing.add_argument("--since", metavar="TIME", help=f"such as {FORMS}")
    actions.add_report("suppressed", "list the rule matches that the host model suppressed", suppressed)
    showing = actions.add_report("show", "show one incident's evidence", show)
    dismissing = actions.add_report("dismiss", "mark an incident as a false alarm", dismiss)
    lifetime = dismissing.add_mutually_exclusive_group()
    lifetime.add_argument(
        "--for", dest="lasting", metavar="DURATION", help="make a rule that expires, as in 30d"
    )
    lifetime.add_argument(
        "--permanent",
        action="store_true",
        help="make a rule that never expires, even if it is for any source",
    )
    confirming = actions.add_report("confirm", "mark an incident as a real attack", confirm)
    add_class_flag(confirming, "(default: the alert's class)")
    for action in showing, dismissing, confirming:
        action.add_argument("id", metavar="ID", help="the incident's id, or enough of its start")
    for action in dismissing, confirming:
        action.add_argument("--note", default="", help="why, for whoever reads the list of labels")


def list_incidents(args: argparse.Namespace) -> Report:
    from fl5g_agent.store import incidents

    since = parse_time(args.since, time.time()) if args.since else 0
    reviews = _reviews(args)
    with state.as_owner(args.state_dir), incidents.INCIDENTS.reading(args.state_dir) as db:
        listed = incidents.read(db, incidents.OPEN_SINCE, since)
    data = [_describe(each, reviews.get(each.id)) for each in listed]
    if not data:
        return Report(data, "No incidents.")
    still_open = [each for each in data if each["state"] == "open"]
    current = _ask_agent(args, "flows") if still_open else {}
    for each in still_open:
        if each["id"] in current:
            each.update(flows=current[each["id"]], figures="current")
    note = STALE if any(each["id"] not in current for each in still_open) else ""
    return Report(
        data, note, [Section("Incidents", ([each[key] for key in LISTED] for each in data), LISTED)]
    )


def suppressed(args: argparse.Namespace) -> Report:
    found = status_socket.put_question(args.state_dir, "agent", "suppressed").get("suppressed", [])
    data = [{**each, "last": format_time(each["last"])} for each in found]
    if not data:
        return Report(data, "No match has been suppressed since the agent started.")
    rows = ([each[key] for key in SUPPRESSED] for each in data)
    return Report(data, tables=[Section("Suppressed matches", rows, SUPPRESSED)])


def show(args: argparse.Namespace) -> Report:
    from fl5g_agent.store import incidents, responses

    with state.as_owner(args.state_dir), incidents.INCIDENTS.reading(args.state_dir) as db:
        incident, samples = incidents.find(db, args.id)
    with state.as_owner(args.state_dir), responses.RESPONSES.reading(args.state_dir) as db:
        runs = [
            each._asdict() | {"first": format_time(each.first), "last": format_time(each.last)}
            for each in responses.read(db, incident.id)
        ]
    current = incident.metadata("phase") != "close" and _ask_agent(args, f"incident {incident.id}")
    latest = incident._replace(record=current) if current else incident
    facts = _describe(latest, _reviews(args).get(incident.id)) | {"samples": len(samples)}
    facts |= {"figures": "current"} if current else {}
    metadata = latest.record["alert"]["metadata"]
    tables = [
        Section("Incident", facts.items()),
        Section("Top sources", ([source] for source in metadata.get("top_sources", ()))),
        Section("Sample flows", ([flow] for flow in metadata.get("sample_flows", ()))),
    ]
    if runs:
        shown = (each | {"output": "; ".join(each["output"].splitlines())} for each in runs)
        tables.append(Section("Response", ([each[key] for key in RESPONSE] for each in shown), RESPONSE))
    return Report({**facts, "responses": runs, "record": incident.record}, tables=tables)


def dismiss(args: argparse.Namespace) -> Report:
    from fl5g_agent.store import labelling

    lasting = None if args.lasting is None else rule_lifetime(args.lasting)
    with state.as_owner(args.state_dir):
        label, rule = labelling.dismiss(
            args.state_dir, args.id, args.note, time.time(), math.inf if args.permanent else lasting
        )
    data, lines = _outcome(args, label)
    if not rule:
        lines.append("It has no address to allow, so it can come again until a model has learnt this.")
    elif not label.allow_rule:
        lines.append(f"Your allow rule {rule.id} is left as it was. {describe_rule(rule)}")
    else:
        lines.append(f"Allow rule {rule.id} is in force. {describe_rule(rule)}")
        if rule.expires and lasting is None:
            lines.append(
                "A rule for any source expires. For a longer one, run"
                f" `fl5g-agent label withdraw {label.id}` and dismiss again with --for or --permanent."
            )
    return Report({**data, "rule": msgspec.to_builtins(rule)}, "\n".join(lines))


def confirm(args: argparse.Namespace) -> Report:
    from fl5g_agent.models import class_named
    from fl5g_agent.store import labelling

    with state.as_owner(args.state_dir):
        class_name = None if args.class_name is None else class_named(args.class_name, args.state_dir)
        label = labelling.confirm(args.state_dir, args.id, class_name, args.note, time.time())
    data, lines = _outcome(args, label)
    return Report(data, "\n".join(lines))


def _outcome(args: argparse.Namespace, label: "Label") -> tuple[dict[str, Any], list[str]]:
    from fl5g_agent.store import labelling

    with state.as_owner(args.state_dir):
        effect = labelling.effect_of(args.state_dir, label)
    review = f"Label {label.id}: incident {label.incident} is {label.action}ed."
    use = f"they count as {label.class_name} in training" if label.trains else NOT_TRAINED
    lines = [f"{review} Matched {label.matched:,} flows; {use}.", *describe_effect(effect)]
    return msgspec.to_builtins(label) | effect.as_json(), lines


def _ask_agent(args: argparse.Namespace, question: str) -> dict[str, Any]:
    try:
        return status_socket.put_question(args.state_dir, "agent", question)
    except StateError:  # the stored figures are shown, and marked as such
        return {}


def _reviews(args: argparse.Namespace) -> dict[str | None, "Label"]:
    from fl5g_agent.store import labels

    with state.as_owner(args.state_dir), labels.LABELS.reading(args.state_dir) as db:
        return {label.incident: label for label in labels.active(db)}


def _describe(incident: "StoredIncident", label: "Label | None") -> dict[str, Any]:
    record = incident.record
    return {
        "id": incident.id,
        "opened": format_time(incident.opened),
        "updated": format_time(incident.updated),
        "state": "closed" if incident.metadata("phase") == "close" else "open",
        "attack": record["alert"]["signature"].removeprefix("FL5G "),
        **{key: incident.metadata(key) for key in ("kind", "class", "basis", "reason", "origin")},
        "victim": incident.metadata("victim_network") or record.get("dest_ip"),
        "source": record.get("src_ip"),
        "flows": int(incident.metadata("flows")),
        "figures": "last alert",
        "judgement": f"{label.action}ed" if label else None,
        "label": label.id if label else None,
    }
