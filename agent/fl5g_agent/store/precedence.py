"""Whose label a flow gets when several cover it.

Labelled input is the weakest, then a period declared normal, then the operator's other labels by age.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fl5g_agent.store.labels import Action, Label
from fl5g_agent.store.sampling import Sample, flow_hashes
from fl5g_shared.flows import Flows
from fl5g_shared.vocabulary import BENIGN, CLASSES


class _Ranking(NamedTuple):
    """The operator's labels, the weakest first, and all their flows. The arrays index `labels`."""

    labels: list[Label]
    flows: Flows
    owner: NDArray[np.intp]  # the label that each flow was kept for
    winner: NDArray[np.intp]  # the label that decides its class


def resolve(streamed: Mapping[str, Sample], labelled: Mapping[Label, Sample]) -> Flows:
    """One set of flows from labelled input, by origin, and from the operator's labels."""
    ranked, flows, owner, winner = _rank(labelled)
    inputs = Flows.concat([_overruled(sample, origin, ranked) for origin, sample in streamed.items()])
    if not ranked:
        return inputs
    both = Flows.concat([inputs, flows.take(owner == winner)])
    layer = (np.arange(len(both)) >= len(inputs)).astype(np.intp)
    return both.take(layer == _highest_among_copies(both, layer))


def conflicts(labelled: Mapping[Label, Sample]) -> dict[tuple[Label, Label], int]:
    """For a label and one of another class that overrules it, how many of its flows it loses."""
    ranked, _, owner, winner = _rank(labelled)
    pairs = Counter(zip(owner.tolist(), winner.tolist(), strict=True))
    return {
        (ranked[loser], ranked[other]): flows
        for (loser, other), flows in pairs.items()
        if ranked[loser].class_name != ranked[other].class_name
    }


def in_force(labelled: Mapping[Label, Sample], label: Label) -> Flows:
    """The flows of one label that no other takes from it."""
    ranked, flows, owner, winner = _rank(labelled)
    return flows.take((owner == ranked.index(label)) & (owner == winner))


def count_contradicted(flows: Flows) -> int:
    """How many of the flows are also there under another class."""
    classes = flows.label.astype(np.intp)
    highest, lowest = _highest_among_copies(flows, classes), -_highest_among_copies(flows, -classes)
    return int(np.count_nonzero(highest != lowest))


def _rank(labelled: Mapping[Label, Sample]) -> _Ranking:
    ranked = sorted(labelled, key=lambda label: (label.action != Action.NORMAL, label.id))
    sample = Sample.concat([labelled[label] for label in ranked])
    owner = np.repeat(np.arange(len(ranked)), [len(labelled[label]) for label in ranked])
    normal = np.array([label.action == Action.NORMAL for label in ranked], np.bool_)[owner]
    winner = _highest_among_copies(sample.flows, owner)
    for rank, label in enumerate(ranked):
        selection, code = label.selection, CLASSES.index(label.class_name)
        takes = np.zeros(len(sample), np.bool_)
        # A label speaks for flows that it covers but did not sample. Only their label knows their origin.
        same_origin = np.array([selection.origin in (None, each.selection.origin) for each in ranked])[owner]
        rivals = same_origin & (winner < rank) & (sample.flows.label != code) & (sample.arrived <= label.made)
        if label.trains and rivals.any():
            takes |= rivals & replace(selection, origin=None).matches(sample, "")
        # A normal period leaves out the time and hosts of whatever the operator has called an attack.
        if code != BENIGN and normal.any():
            takes |= (
                normal & (winner < rank) & replace(selection, origin=None, classes=()).matches(sample, "")
            )
        winner[takes] = rank
    return _Ranking(ranked, sample.flows, owner, winner)


def _overruled(sample: Sample, origin: str, ranked: Sequence[Label]) -> Flows:
    """A label also speaks for flows that it covers but did not sample, if they had arrived by then."""
    classes = sample.flows.label.copy()
    for label in ranked:
        if label.trains:
            covered = label.selection.matches(sample, origin) & (sample.arrived <= label.made)
            classes[covered] = CLASSES.index(label.class_name)
    return sample.flows.labelled(classes)


def _highest_among_copies(flows: Flows, values: NDArray[np.intp]) -> NDArray[np.intp]:
    """For each flow, the highest value that any record of that same flow has."""
    identity = np.unique(flow_hashes(flows), return_inverse=True)[1]
    highest = np.full(len(flows), np.iinfo(np.intp).min)
    np.maximum.at(highest, identity, values)
    return highest[identity]
