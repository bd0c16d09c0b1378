"""What an operator can do: judge an incident, label remembered flows, and take either back."""

import math
import sys
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from fl5g_agent.incidents import allow
from fl5g_agent.store import buffer, incidents, labels, samples
from fl5g_agent.store.buffer import BUFFER, read_labels, summary
from fl5g_agent.store.history import HISTORY, SLOT_SECONDS
from fl5g_agent.store.incidents import INCIDENTS, OPEN_SINCE, StoredIncident
from fl5g_agent.store.labels import LABELS, Action, Label, Selection
from fl5g_agent.store.sampling import Sample, downsample, flow_hashes
from fl5g_agent.store.times import format_time
from fl5g_shared.errors import ConfigError, StateError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN, CLASSES
from fl5g_shared.training.dataset import Examples
from fl5g_shared.training.local import ambiguous

FLOWS_PER_LABEL = 5000
ANY_SOURCE_SECONDS = 86400  # how long a dismissal's rule lasts by default, if it names no source
LEAD_SECONDS = 10  # how long before its first alert an undated incident's flows are looked for
WORTH_READING = "(?1 IS NULL OR origin = ?1) AND latest >= ?2"


@dataclass(frozen=True)
class Matches:
    sample: Sample  # at most FLOWS_PER_LABEL of the flows
    verdicts: Counter[str]  # of all of them
    origins: Counter[str]


@dataclass(frozen=True)
class Effect:
    """What a label does beside the others, in flows."""

    overrules: dict[Label, int]
    overruled_by: dict[Label, int]
    unlearnt: int

    def as_json(self) -> dict[str, object]:
        return {
            "overrules": [{"label": label.id, "flows": n} for label, n in self.overrules.items()],
            "overruled_by": [{"label": label.id, "flows": n} for label, n in self.overruled_by.items()],
            "unlearnt": self.unlearnt,
        }


def search(state_dir: Path, selection: Selection, now: float) -> Matches:
    """The remembered flows that a selection covers."""
    parts: list[Sample] = []
    verdicts: Counter[str] = Counter()
    origins: Counter[str] = Counter()
    with HISTORY.reading(state_dir) as db:
        for shelf, lot in samples.read(db, WORTH_READING, selection.origin, selection.start - 1):
            if (rows := selection.matches(lot, shelf.origin)).any():
                parts.append(lot.take(rows))
                origins[shelf.origin] += len(parts[-1])
                verdicts += Counter(
                    dict(zip(CLASSES, np.bincount(parts[-1].flows.label).tolist(), strict=False))
                )
                if sum(map(len, parts)) > 10 * FLOWS_PER_LABEL:
                    parts = [downsample(Sample.concat(parts), FLOWS_PER_LABEL, now)[0]]
    return Matches(downsample(Sample.concat(parts), FLOWS_PER_LABEL, now)[0], verdicts, origins)


def label_flows(state_dir: Path, draft: Label, dry_run: bool = False) -> tuple[Label, Matches]:
    """Give the remembered flows that the draft selects its class."""
    matches = search(state_dir, draft.selection, draft.made)
    if not matches.sample:
        raise StateError(f"no remembered flow matches, so nothing was labelled; {_coverage(state_dir)}")
    if draft.action == Action.NORMAL and draft.selection.origin is None:
        _refuse_labelled_attacks(state_dir, matches.origins)
    label = replace(draft, matched=matches.origins.total())
    if dry_run:
        return label, matches
    with LABELS.writing(state_dir) as db:
        return labels.add(db, label, matches.sample), matches


def effect_of(state_dir: Path, label: Label, unstored: Sample | None = None) -> Effect:
    """The effect of a stored label or, given its flows, of one that would be the newest."""
    labelled = read_labels(state_dir)
    if unstored is not None:
        label, flows = (
            replace(label, id=sys.maxsize),
            unstored.flows.labelled(CLASSES.index(label.class_name)),
        )
        labelled[label] = Sample(flows, unstored.arrived, unstored.ticket)
    labelled.setdefault(label, Sample.concat([]))  # it may just have been withdrawn
    conflicts = buffer.conflicts(labelled).items()
    return Effect(
        overrules={loser: flows for (loser, winner), flows in conflicts if winner == label},
        overruled_by={winner: flows for (loser, winner), flows in conflicts if loser == label},
        unlearnt=count_unlearnt(buffer.in_force(labelled, label)),
    )


def count_unlearnt(flows: Flows) -> int:
    """How many of these labelled flows training leaves out."""
    benign = flows.take(flows.label == BENIGN)
    return int(np.count_nonzero(ambiguous(Examples.of(benign)))) if benign else 0


def incidents_during(state_dir: Path, selection: Selection) -> list[str]:
    """The ids of the incidents that were open in the selection's time, and that nobody has judged."""
    with LABELS.reading(state_dir) as db:
        judged = {label.incident for label in labels.active(db)}
    with INCIDENTS.reading(state_dir) as db:
        during = incidents.read(db, f"opened <= ? AND {OPEN_SINCE}", selection.end, selection.start)
    unjudged = (incident for incident in during if incident.id not in judged)
    return [incident.id for incident in unjudged if selection.origin in (None, incident.says("origin"))]


def dismiss(
    state_dir: Path, incident_id: str, note: str, now: float, lasting: float | None
) -> tuple[Label, allow.Rule | None]:
    """Verdicts are corrected by training. Shape is not, so where it played a part there is also a rule.

    `lasting` is the rule's life in seconds, and infinite for a permanent one.
    """
    incident, label, sample = _judge(state_dir, incident_id, Action.DISMISS, CLASSES[BENIGN], note, now)
    wants_rule = lasting is not None or incident.says("basis") != "verdicts"
    rule = allow.rule_for(incident.record) if wants_rule else None
    if not rule and not (label.trains and sample):
        raise StateError(f"incident {incident.id} has no flows to train on, and no address to allow")
    if lasting is None:
        lasting = math.inf if rule and rule.peer else ANY_SOURCE_SECONDS
    if rule and lasting < math.inf:
        rule = rule.lasting(lasting, now)
    with LABELS.writing(state_dir) as db:
        standing = labels.active(db)
        _refuse_a_second_judgement(standing, incident)
        if rule and (own := _operators_own(state_dir, rule, standing, now)):
            return labels.add(db, label, sample), own
        label = labels.add(db, replace(label, allow_rule=rule.id if rule else None), sample)
        if rule:
            allow.add_rules(state_dir, [rule])
    return label, rule


def confirm(state_dir: Path, incident_id: str, class_name: str | None, note: str, now: float) -> Label:
    """Flows that only their shape gave away look ordinary one by one, and must not be learnt as attacks."""
    if class_name == CLASSES[BENIGN]:
        raise ConfigError("an incident cannot be confirmed as Benign; dismiss it instead")
    incident, label, sample = _judge(state_dir, incident_id, Action.CONFIRM, class_name, note, now)
    if label.trains and not sample:
        raise StateError(f"no flow of incident {incident.id} is remembered, so nothing was labelled")
    with LABELS.writing(state_dir) as db:
        _refuse_a_second_judgement(labels.active(db), incident)
        return labels.add(db, label, sample)


def withdraw(state_dir: Path, number: int) -> tuple[Label, bool]:
    """Returns the label, and whether its allow rule went too. A rule stays while another label needs it."""
    with LABELS.writing(state_dir) as db:
        others = {label.id: label for label in labels.active(db)}
        label = others.pop(number, None)
        if label is None:
            raise StateError(f"there is no label {number}; see `fl5g-agent label list`")
        labels.remove(db, label)
        if label.allow_rule and all(other.allow_rule != label.allow_rule for other in others.values()):
            return label, allow.remove_rule(state_dir, label.allow_rule)
    return label, False


def purge(state_dir: Path, origin: str) -> tuple[int, int]:
    """Forget an origin's flows. Returns how many were in the buffer, and how many in the history."""
    with BUFFER.writing(state_dir) as labelled, HISTORY.writing(state_dir) as history:
        removed = (
            samples.remove(labelled, "origin = ?", origin),
            samples.remove(history, "origin = ?", origin),
        )
    if not any(removed):
        raise StateError(f"no flow has the origin {origin!r}; see `fl5g-agent buffer show`")
    return removed


def _judge(
    state_dir: Path, incident_id: str, action: Action, class_name: str | None, note: str, now: float
) -> tuple[StoredIncident, Label, Sample]:
    """The incident, a label for it, and its samples together with the remembered flows that belong to it."""
    with INCIDENTS.reading(state_dir) as db:
        incident, evidence = incidents.find(db, incident_id)
    selection = _selection_of(incident, now)
    matches = search(state_dir, selection, now)
    both = Sample.concat([matches.sample, evidence])
    hashes, remembered = flow_hashes(both.flows), len(matches.sample)
    further = evidence.take(~np.isin(hashes[remembered:], hashes[:remembered]))
    label = Label(
        made=now,
        action=action,
        class_name=class_name or incident.says("class"),
        selection=selection,
        matched=matches.origins.total() + len(further),
        trains=incident.says("basis") != "shape",
        incident=incident.id,
        note=note,
    )
    return incident, label, Sample.concat([matches.sample, further])


def _selection_of(incident: StoredIncident, now: float) -> Selection:
    """Flows of the incident's time and hosts that the model gave its class, not all the victim's."""
    start, end = incident.opened - LEAD_SECONDS, incident.updated
    if {"start", "end"} <= (flow := incident.record.get("flow", {})).keys():
        start, end = (datetime.fromisoformat(flow[key]).timestamp() for key in ("start", "end"))
    rule = allow.rule_for(incident.record)
    return Selection(
        start=start,
        end=end if incident.says("phase") == "close" else max(end, now),
        addresses=(rule.address,) if rule else (),
        peers=(rule.peer,) if rule and rule.peer else (),
        origin=incident.says("origin"),
        classes=(CLASSES.index(incident.says("class")),),
    )


def _refuse_a_second_judgement(standing: list[Label], incident: StoredIncident) -> None:
    for label in standing:
        if label.incident == incident.id:
            raise StateError(
                f"incident {incident.id} is already {label.action}ed;"
                f" to change that, first run `fl5g-agent label withdraw {label.id}`"
            )


def _refuse_labelled_attacks(state_dir: Path, origins: Counter[str]) -> None:
    """Whoever calls an afternoon normal seldom means the data set that they replayed in it."""
    labelled = summary(state_dir).origins
    for origin in origins:
        if labelled.get(origin, {}).keys() - {CLASSES[BENIGN]}:
            raise StateError(
                f"the period holds flows from {origin!r}, which has sent labelled attacks; nothing was"
                f" labelled. Say with --origin which was normal: {', '.join(map(repr, origins))}"
            )


def _operators_own(state_dir: Path, rule: allow.Rule, standing: list[Label], now: float) -> allow.Rule | None:
    """The same rule, if the operator wrote it: a dismissal must neither change it nor later remove it."""
    if any(label.allow_rule == rule.id for label in standing):
        return None
    return next(
        (own for own in allow.load_rules(state_dir) if own.id == rule.id and not own.expired(now)), None
    )


def _coverage(state_dir: Path) -> str:
    with HISTORY.reading(state_dir) as db:
        first, last = db.execute("SELECT min(slot), max(newest) FROM lots").fetchone()
    if first is None:
        return f"{state_dir} holds no history of flows"
    return f"the history samples what arrived from {format_time(first * SLOT_SECONDS)} to {format_time(last)}"
