"""What an operator can do: dismiss or confirm an incident, label past flows, and withdraw a label."""

import math
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from fl5g_agent.incidents import allow
from fl5g_agent.store import buffer, incidents, labels, samples, window_samples
from fl5g_agent.store.buffer import BUFFER, read_labels, summary
from fl5g_agent.store.history import HISTORY, PERIOD_SECONDS
from fl5g_agent.store.incidents import INCIDENTS, OPEN_SINCE, StoredIncident
from fl5g_agent.store.labels import LABELS, Action, Label, Selection
from fl5g_agent.store.sampling import Sample, downsample, flow_hashes
from fl5g_agent.store.window_samples import Windows
from fl5g_agent.store.window_search import MAY_MATCH, Lesson, lesson_of, search_windows
from fl5g_shared.cli.display import format_time
from fl5g_shared.errors import ConfigError, StateError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN, CLASSES, NO_VERDICT
from fl5g_shared.model.host import FIRST_OWN, HARMLESS
from fl5g_shared.rules.allow import Rule
from fl5g_shared.training.dataset import Examples
from fl5g_shared.training.local import ambiguous

FLOWS_PER_LABEL = 5000
HISTORY_LAG_SECONDS = 2  # an incident is on disk sooner than its flows and windows
ANY_SOURCE_SECONDS = 86400  # how long a dismissal's rule lasts by default, if it names no source
LEAD_SECONDS = 10  # how long before its first alert an undated incident's flows are looked for
EARLIER_SECONDS = 120  # and how long before its first flow a false alarm's windows are
HOST_MODEL = "host-model"  # as an alert's rule
NONE = "none"  # among the counts of verdicts


@dataclass(frozen=True)
class Matches:
    sample: Sample  # at most FLOWS_PER_LABEL of the flows
    verdicts: Counter[str]  # of all of them
    origins: Counter[str]
    windows: dict[str, Windows] = field(default_factory=dict)  # by origin
    left_out: int = 0  # flows of an attack that look benign one by one


@dataclass(frozen=True)
class Effect:
    """What a label does beside the others, in flows."""

    overrules: dict[Label, int]
    overruled_by: dict[Label, int]
    unlearnt: int
    lesson: Lesson

    def as_json(self) -> dict[str, object]:
        return {
            "overrules": [{"label": label.id, "flows": n} for label, n in self.overrules.items()],
            "overruled_by": [{"label": label.id, "flows": n} for label, n in self.overruled_by.items()],
            "unlearnt": self.unlearnt,
            "windows": self.lesson.windows,
            "ordinary_windows": self.lesson.ordinary,
        }


def search(state_dir: Path, selection: Selection, now: float) -> Matches:
    """The stored flows that a selection covers."""
    parts: list[Sample] = []
    verdicts: Counter[str] = Counter()
    origins: Counter[str] = Counter()
    with HISTORY.reading(state_dir) as db:
        for stratum, chunk in samples.read(db, MAY_MATCH, selection.origin, selection.start - 1):
            if (rows := selection.matches(chunk, stratum.origin)).any():
                parts.append(chunk.take(rows))
                origins[stratum.origin] += len(parts[-1])
                counts = np.bincount(parts[-1].flows.label - NO_VERDICT).tolist()
                verdicts += Counter(dict(zip((NONE, *CLASSES), counts, strict=False)))
                if sum(map(len, parts)) > 10 * FLOWS_PER_LABEL:
                    parts = [downsample(Sample.concat(parts), FLOWS_PER_LABEL, now)[0]]
    return Matches(downsample(Sample.concat(parts), FLOWS_PER_LABEL, now)[0], verdicts, origins)


def label_flows(
    state_dir: Path, draft: Label, dry_run: bool = False, all_flows: bool = False
) -> tuple[Label, Matches]:
    """Give the stored flows and windows that the draft selects its class.

    An attack's flows that look benign one by one are left to the host model, if it has windows to learn from:
    the flow model could only learn them by flagging ordinary flows too. `all_flows` trains it on them anyway.
    """
    matches = search(state_dir, draft.selection, draft.made)
    windows = search_windows(state_dir, draft.selection, draft.code)
    if not matches.sample and not windows:
        raise StateError(f"no stored flow matches, so nothing was labelled; {_coverage(state_dir)}")
    if draft.action == Action.NORMAL and draft.selection.origin is None:
        _refuse_labelled_attacks(state_dir, matches.origins)
    label = replace(draft, matched=matches.origins.total(), trains=draft.code != FIRST_OWN)
    sample, left_out = matches.sample if label.trains else Sample.concat([]), 0
    if label.trains and label.code != BENIGN and windows and not all_flows:
        flagged = replace(draft.selection, classes=tuple(range(BENIGN + 1, len(CLASSES))))
        sample = search(state_dir, flagged, draft.made).sample
        left_out = matches.verdicts[CLASSES[BENIGN]] + matches.verdicts[NONE]
    if label.code == BENIGN and label.action == Action.RANGE:
        _mark_false_alarms(state_dir, windows, draft.made)
    matches = Matches(sample, matches.verdicts, matches.origins, windows, left_out)
    if dry_run:
        return label, matches
    with LABELS.writing(state_dir) as db:
        return labels.add(db, label, sample, windows), matches


def effect_of(state_dir: Path, label: Label, unstored: Matches | None = None) -> Effect:
    """The effect of a stored label or, given its matches, of one that would be the newest."""
    labelled = read_labels(state_dir)
    if unstored is not None:
        label = replace(label, id=sys.maxsize)
        labelled[label] = unstored.sample.labelled(label.class_name) if label.trains else unstored.sample
        lesson = lesson_of(unstored.windows.values())
    else:
        with LABELS.reading(state_dir) as db:
            lesson = lesson_of(some for _, some in window_samples.read(db, "label = ?", label.id))
    labelled.setdefault(label, Sample.concat([]))  # it may just have been withdrawn
    conflicts = buffer.conflicts(labelled).items()
    return Effect(
        overrules={loser: flows for (loser, winner), flows in conflicts if winner == label},
        overruled_by={winner: flows for (loser, winner), flows in conflicts if loser == label},
        unlearnt=count_ambiguous(buffer.in_force(labelled, label)),
        lesson=lesson,
    )


def count_ambiguous(flows: Flows) -> int:
    """How many of these labelled flows training leaves out."""
    benign = flows.take(flows.label == BENIGN)
    return int(np.count_nonzero(ambiguous(Examples.of(benign)))) if benign else 0


def incidents_during(state_dir: Path, selection: Selection) -> list[str]:
    """The ids of the incidents that were open in the selection's time, and that nobody has reviewed."""
    with LABELS.reading(state_dir) as db:
        reviewed = {label.incident for label in labels.active(db)}
    with INCIDENTS.reading(state_dir) as db:
        during = incidents.read(db, f"opened <= ? AND {OPEN_SINCE}", selection.end, selection.start)
    unreviewed = (incident for incident in during if incident.id not in reviewed)
    return [incident.id for incident in unreviewed if selection.origin in (None, incident.metadata("origin"))]


def dismiss(
    state_dir: Path, incident_id: str, note: str, now: float, lasting: float | None
) -> tuple[Label, Rule | None]:
    """Training corrects the model. An alert that also came from the traffic pattern gets an allow rule.

    `lasting` is the rule's life in seconds, and infinite for a permanent one.
    """
    incident, label, sample, windows = _review(
        state_dir, incident_id, Action.DISMISS, CLASSES[BENIGN], note, now
    )
    wants_rule = lasting is not None or incident.metadata("basis") != "verdicts"
    rule = allow.rule_for(incident.record) if wants_rule else None
    if not rule and not windows and not (label.trains and sample):
        raise StateError(f"incident {incident.id} has no flows to train on, and no address to allow")
    if lasting is None:
        lasting = math.inf if rule and rule.peer else ANY_SOURCE_SECONDS
    if rule and lasting < math.inf:
        rule = rule.lasting(lasting, now)
    with LABELS.writing(state_dir) as db:
        active = labels.active(db)
        _refuse_second_review(active, incident)
        if rule and (own := _operators_rule(state_dir, rule, active, now)):
            return labels.add(db, label, sample, windows), own
        label = labels.add(db, replace(label, allow_rule=rule.id if rule else None), sample, windows)
        if rule:
            allow.add_rules(state_dir, [rule])
    return label, rule


def confirm(state_dir: Path, incident_id: str, class_name: str | None, note: str, now: float) -> Label:
    """Flows found only by their traffic pattern look benign one by one, and must not train as attacks."""
    if class_name == CLASSES[BENIGN]:
        raise ConfigError("an incident cannot be confirmed as Benign; dismiss it instead")
    incident, label, sample, windows = _review(state_dir, incident_id, Action.CONFIRM, class_name, note, now)
    if label.trains and not sample and not windows:
        raise StateError(f"no flow of incident {incident.id} is stored, so nothing was labelled")
    with LABELS.writing(state_dir) as db:
        _refuse_second_review(labels.active(db), incident)
        return labels.add(db, label, sample, windows)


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
    """Forget an origin's flows and windows. Returns the flows gone from the buffer, and from the history."""
    with BUFFER.writing(state_dir) as labelled, HISTORY.writing(state_dir) as history:
        from_buffer, from_history = (samples.remove(db, "origin = ?", origin) for db in (labelled, history))
        windows = sum(window_samples.remove(db, "origin = ?", origin) for db in (labelled, history))
    if not (from_buffer or from_history or windows):
        raise StateError(f"no flow has the origin {origin!r}; see `fl5g-agent buffer show`")
    return from_buffer, from_history


def _review(
    state_dir: Path, incident_id: str, action: Action, class_name: str | None, note: str, now: float
) -> tuple[StoredIncident, Label, Sample, dict[str, Windows]]:
    """The incident, a label for it, its samples with the stored flows that belong to it, and its windows."""
    with INCIDENTS.reading(state_dir) as db:
        incident, examples = incidents.find(db, incident_id)
    if 0 <= (age := time.time() - incident.opened) < HISTORY_LAG_SECONDS:
        time.sleep(HISTORY_LAG_SECONDS - age)
    selection = _selection_of(incident, now)
    matches = search(state_dir, selection, now)
    both = Sample.concat([matches.sample, examples])
    hashes, stored = flow_hashes(both.flows), len(matches.sample)
    further = examples.take(~np.isin(hashes[stored:], hashes[:stored]))
    class_name = class_name or incident.metadata("class")
    by_pattern = incident.metadata("basis") == "shape" or (
        action == Action.CONFIRM and incident.metadata("rule") == HOST_MODEL
    )
    label = Label(
        made=now,
        action=action,
        class_name=class_name,
        selection=selection,
        matched=matches.origins.total() + len(further),
        trains=class_name in CLASSES and not by_pattern,
        incident=incident.id,
        note=note,
    )
    sample = Sample.concat([matches.sample, further])
    if not selection.addresses:
        return incident, label, sample, {}
    if action == Action.DISMISS:
        hosts = _false_alarm_selection(incident, now)
        hosts = replace(hosts, end=max(hosts.end, now)) if hosts.peers else hosts
        windows = search_windows(state_dir, hosts, HARMLESS, _other_attacks(state_dir, incident, now))
    else:
        hosts = replace(selection, classes=())
        windows = search_windows(state_dir, hosts, label.code)
    if not hosts.peers:
        windows = _of_attackers(windows, incident, sample)
    return incident, replace(label, window_selection=hosts), sample, windows


def _false_alarm_selection(incident: StoredIncident, now: float) -> Selection:
    selection = _selection_of(incident, now)
    return replace(selection, start=selection.start - EARLIER_SECONDS, classes=())


def _other_attacks(state_dir: Path, incident: StoredIncident, now: float) -> list[Selection]:
    """What its source did later is dismissed with it, but not while it was attacking in another way."""
    with INCIDENTS.reading(state_dir) as db:
        later = incidents.read(db, "opened > ?", incident.updated)
    return [
        _selection_of(each, now)
        for each in later
        if each.metadata("kind") != incident.metadata("kind")
        and incident.record.get("src_ip") in each.record["alert"]["metadata"].get("top_sources", ())
    ]


def _of_attackers(
    windows: dict[str, Windows], incident: StoredIncident, sample: Sample
) -> dict[str, Windows]:
    """Leaves out the victim's other clients, where an incident has many sources."""
    known = {*incident.record["alert"]["metadata"].get("top_sources", ()), *sample.flows.src.to_pylist()}
    kept = {origin: some[labels.is_from(some, known)] for origin, some in windows.items()}
    return {origin: some for origin, some in kept.items() if len(some)}


def _mark_false_alarms(state_dir: Path, windows: dict[str, Windows], now: float) -> None:
    """Benign windows that belong to an incident teach the host model to suppress its like."""
    for origin, some in windows.items():
        with INCIDENTS.reading(state_dir) as db:
            since = incidents.read(db, OPEN_SINCE, some["arrived"].min())
        for selection in (_false_alarm_selection(incident, now) for incident in since):
            if selection.addresses:
                some["label"][selection.covers(some, origin)] = HARMLESS


def _selection_of(incident: StoredIncident, now: float) -> Selection:
    """Flows of the incident's time and hosts that the model gave its class, not all the victim's."""
    start, end = incident.opened - LEAD_SECONDS, incident.updated
    if {"start", "end"} <= (flow := incident.record.get("flow", {})).keys():
        start, end = (datetime.fromisoformat(flow[key]).timestamp() for key in ("start", "end"))
    rule, class_name = allow.rule_for(incident.record), incident.metadata("class")
    return Selection(
        start=start,
        end=end if incident.metadata("phase") == "close" else max(end, now),
        addresses=(rule.address,) if rule else (),
        peers=(rule.peer,) if rule and rule.peer else (),
        origin=incident.metadata("origin"),
        classes=(CLASSES.index(class_name),)
        if class_name in CLASSES
        else tuple(range(BENIGN + 1, len(CLASSES))),
    )


def _refuse_second_review(active: list[Label], incident: StoredIncident) -> None:
    for label in active:
        if label.incident == incident.id:
            raise StateError(
                f"incident {incident.id} is already {label.action}ed;"
                f" to change that, first run `fl5g-agent label withdraw {label.id}`"
            )


def _refuse_labelled_attacks(state_dir: Path, origins: Counter[str]) -> None:
    """A period declared normal is seldom meant to include a data set that was replayed during it."""
    labelled = summary(state_dir).origins
    for origin in origins:
        if labelled.get(origin, {}).keys() - {CLASSES[BENIGN]}:
            raise StateError(
                f"the period holds flows from {origin!r}, which has sent labelled attacks; nothing was"
                f" labelled. Say with --origin which was normal: {', '.join(map(repr, origins))}"
            )


def _operators_rule(state_dir: Path, rule: Rule, active: list[Label], now: float) -> Rule | None:
    """The same rule, if the operator wrote it: a dismissal must neither change it nor later remove it."""
    if any(label.allow_rule == rule.id for label in active):
        return None
    return next(
        (own for own in allow.load_rules(state_dir) if own.id == rule.id and not own.expired(now)), None
    )


def _coverage(state_dir: Path) -> str:
    with HISTORY.reading(state_dir) as db:
        first, last = db.execute("SELECT min(slot), max(newest) FROM lots").fetchone()
    if first is None:
        return f"{state_dir} holds no history of flows"
    return (
        f"the history samples what arrived from {format_time(first * PERIOD_SECONDS)} to {format_time(last)}"
    )
