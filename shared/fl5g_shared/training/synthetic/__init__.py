"""Generated flows of every class, written from what is public about the attack tools and common protocols.

They are a probe for damaged models, material for rehearsal and augmentation, and the demo's traffic. They
hold no real row, and a score on them says nothing of accuracy on a real network.
"""

import numpy as np

from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.training.synthetic.attacks import ATTACKS
from fl5g_shared.training.synthetic.benign import ORDINARY
from fl5g_shared.training.synthetic.columns import RandomColumns

_KINDS = {"Benign": ORDINARY, **ATTACKS}


def synthetic_flows(rng: np.random.Generator, per_class: int) -> Flows:
    """Labelled flows without addresses or times, class by class."""
    return Flows.concat([synthetic_class(name, rng, per_class) for name in CLASSES])


def synthetic_class(name: str, rng: np.random.Generator, size: int) -> Flows:
    """Flows of one class, its kinds of record mixed."""
    shares = np.array(list(_KINDS[name].values()))
    counts = rng.multinomial(size, shares / shares.sum())
    flows = Flows.concat(
        [kind(RandomColumns(rng, count)) for kind, count in zip(_KINDS[name], counts, strict=True)]
    )
    return flows.take(rng.permutation(size)).labelled(CLASSES.index(name))
