"""Whose label a flow gets when several cover it.

Labelled input is the weakest, then a period declared normal, then the operator's other labels by age.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from fl5g_agent.store.labels import Action, Label
from fl5g_agent.store.sampling import Sample, flow_hashes
from fl5g_shared.flows import Flows
from fl5g_shared.vocabulary import BENIGN, CLASSES


def resolve(streamed: Mapping[str, Sample], labelled: Mapping[Label, Sample]) -> Flows:
    """One set of flows from labelled input, by origin, and from the operator's labels."""
    ranked = sorted(labelled, key=lambda label: (label.action != Action.NORMAL, label.id))
    attacks = [label for label in ranked if label.class_name != CLASSES[BENIGN]]
    layers = [Flows.concat([_overruled(sample, origin, ranked) for origin, sample in streamed.items()])]
    for label in ranked:
        sample = labelled[label]
        layers.append(_outside(sample, attacks) if label.action == Action.NORMAL else sample.flows)
    return _last_word(layers)


def _overruled(sample: Sample, origin: str, ranked: Sequence[Label]) -> Flows:
    """A label also speaks for flows that it covers but did not sample, if they had arrived by then."""
    classes = sample.flows.label.copy()
    for label in ranked:
        if label.trains:
            covered = label.selection.matches(sample, origin) & (sample.arrived <= label.made)
            classes[covered] = CLASSES.index(label.class_name)
    return sample.flows.labelled(classes)


def _outside(sample: Sample, attacks: Sequence[Label]) -> Flows:
    """A normal period leaves out the time and hosts of whatever the operator has called an attack."""
    clear = np.ones(len(sample), np.bool_)
    for label in attacks:
        clear &= ~replace(label.selection, origin=None, classes=()).matches(sample, "")
    return sample.flows.take(clear)


def _last_word(layers: Sequence[Flows]) -> Flows:
    """Of a flow that is in several layers, keep only what the last of them says."""
    flows = Flows.concat(layers)
    if len(layers) == 1:
        return flows
    layer = np.repeat(np.arange(len(layers)), [len(each) for each in layers])
    identity = np.unique(flow_hashes(flows), return_inverse=True)[1]
    last = np.zeros(len(flows), np.intp)
    np.maximum.at(last, identity, layer)
    return flows.take(layer == last[identity])
