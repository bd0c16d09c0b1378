"""Generated flows of every class, written from what is public about the attack tools and common protocols.

They are a probe for damaged models, material for rehearsal and augmentation, and the demo's traffic. They
hold no real row, and a score on them says nothing of accuracy on a real network.
"""

import numpy as np

from fl5g_shared.flows import Flows
from fl5g_shared.learning.specimens.attacks import ATTACKS
from fl5g_shared.learning.specimens.dice import Dice
from fl5g_shared.learning.specimens.ordinary import ORDINARY
from fl5g_shared.vocabulary import CLASSES

_KINDS = {"Benign": ORDINARY, **ATTACKS}


def specimens(rng: np.random.Generator, per_class: int) -> Flows:
    """Labelled flows without addresses or times, class by class."""
    return Flows.concat([specimens_of(name, rng, per_class) for name in CLASSES])


def specimens_of(name: str, rng: np.random.Generator, size: int) -> Flows:
    """Flows of one class, its kinds of record mixed."""
    shares = np.array(list(_KINDS[name].values()))
    counts = rng.multinomial(size, shares / shares.sum())
    flows = Flows.concat([kind(Dice(rng, count)) for kind, count in zip(_KINDS[name], counts, strict=True)])
    return flows.take(rng.permutation(size)).labelled(CLASSES.index(name))
