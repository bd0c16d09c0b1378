"""`fl5g-agent buffer`: the labelled flows that the station trains on."""

import argparse

from fl5g_agent.commands import describe_unlearnt
from fl5g_shared.cli import command
from fl5g_shared.cli.actions import Actions, Report
from fl5g_shared.cli.display import Section
from fl5g_shared.service import state


def add_to(commands: command.Commands) -> None:
    parser = commands.add_parser(
        "buffer", help="show the labelled flows kept for training, or purge an origin"
    )
    actions = Actions(parser, "agent")
    actions.add_report("show", "count the labelled flows by class and by origin", show)
    purging = actions.add_report("purge", "forget the flows of one origin, such as a trial replay", purge)
    purging.add_argument("origin", metavar="ORIGIN", help="as `buffer show` prints it")


def show(args: argparse.Namespace) -> Report:
    from fl5g_agent.store.buffer import count_contradicted, read_buffer, summary
    from fl5g_agent.store.labelling import count_ambiguous
    from fl5g_shared.flows.schema import CLASSES

    with state.as_owner(args.state_dir):
        stored, flows = summary(args.state_dir), read_buffer(args.state_dir)
    classes = {name: int((flows.label == code).sum()) for code, name in enumerate(CLASSES)}
    data = {"flows": len(flows), "classes": classes, "origins": stored.origins, "operator": stored.operator}
    conflicts, unlearnt = count_contradicted(flows), count_ambiguous(flows)
    data |= {"conflicts": conflicts, "unlearnt": unlearnt}
    if not flows:
        return Report(data, "The buffer is empty: no labelled flow has arrived, and there are no labels.")
    origins = [(origin, sum(counts.values()), counts) for origin, counts in stored.origins.items()]
    tables = [
        Section("For training", [*classes.items(), ("all", len(flows))], ("class", "flows")),
        Section("From labelled input", origins, ("origin", "flows", "classes")),
        Section("From the operator", stored.operator.items(), ("class", "flows")),
    ]
    remarks = [describe_unlearnt(unlearnt)] if unlearnt else []
    if conflicts:
        remarks.append(
            f"{conflicts:,} flows conflict: labelled input gave the same record different classes."
        )
    return Report(data, "\n".join(remarks), tables)


def purge(args: argparse.Namespace) -> Report:
    from fl5g_agent.store import labelling

    with state.as_owner(args.state_dir):
        labelled, past = labelling.purge(args.state_dir, args.origin)
    return Report(
        {"origin": args.origin, "labelled": labelled, "remembered": past},
        f"Purged {labelled:,} labelled flows from the buffer and {past:,} flows from the history.\n"
        "An operator's labels stay, and so does whatever a model has already learnt.",
    )
