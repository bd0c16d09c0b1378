"""Teaching the host model from a station's labelled windows, and the test that every host model must pass.

One example must do, so each is varied in rate, length, size and background. Built-in windows of ordinary
traffic and generated attacks are rehearsed beside it, so that nothing is forgotten.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl5g_shared.flows.schema import BENIGN
from fl5g_shared.model import host as h
from fl5g_shared.model.features import Matrix
from fl5g_shared.model.host import HARMLESS, HOST_FEATURES, HostModel, HostParameters, attack_probability
from fl5g_shared.model.weights import Weights
from fl5g_shared.training.dataset import Examples

BUILT_IN = Path(__file__).with_name("windows.npz")
STEPS, BATCH, LEARNING_RATE = 1200, 128, 3e-3
TAUGHT_SHARE, NEAR_SHARE, HARD_SHARE = 0.3, 0.15, 0.1
MOST_TAUGHT = 2000
LEAST_FLOWS = 35  # in a window, before the model is taught to call it an attack
NEAR = 1.2  # a built-in window within this distance of a taught one is its near neighbour
ALIKE = 0.25  # and within this, cannot be told from it
MAX_FALSE_WINDOWS = 0.0005  # more than the shipped model's share of the real ordinary windows
MAX_FALSE_GENERATED = 0.1  # with the generated ones, whose like an operator may well call an attack
MAX_LOST = 0.3  # of the windows of a family of built-in attacks that the shipped model calls attacks
MAX_SUPPRESSED = 0.05

_SHARES, _VERDICTS, _MEANS, _SPREADS, _DISTINCT = (
    np.isin(HOST_FEATURES, names) for names in (h.SHARES, h.VERDICT_SHARES, h.MEANS, h.SPREADS, h.DISTINCT)
)
_FLOWS, _RATE = HOST_FEATURES.index("flows"), HOST_FEATURES.index("rate")
# What says more about the station, or the flow model of the day, than about the traffic.
_INCIDENTAL = _VERDICTS | np.isin(HOST_FEATURES, ("known", "peer", "revisits"))
_GROWING = np.isin(HOST_FEATURES, (*h.DISTINCT, "flows"))
_PORT_KINDS = np.isin(HOST_FEATURES, ("web", "high_port"))


class BuiltIn(NamedTuple):
    x: Matrix
    y: NDArray[np.int8]
    family: NDArray[np.str_]
    real: NDArray[np.bool_]  # ordinary captures, alone or as crowds


@functools.cache
def built_in() -> BuiltIn:
    with np.load(BUILT_IN) as stored:
        return BuiltIn(stored["x"].astype(np.float32), stored["y"], stored["family"], stored["real"])


def varied(x: Matrix, rng: np.random.Generator, strength: float = 1) -> Matrix:
    """The same traffic at another rate, length and size, at another station."""
    x, size = x.copy(), len(x)

    def doublings(spread: float, columns: int = 1) -> Matrix:
        return (strength * rng.normal(0, spread, (size, columns)) / h.LOG_UNIT).astype(np.float32)

    longer = doublings(0.5)
    x[:, [_FLOWS]] += longer
    x[:, [_RATE]] += doublings(0.7)
    many = x[:, _DISTINCT] > 2 / h.LOG_UNIT
    x[:, _DISTINCT] += many * (longer + doublings(0.25, len(h.DISTINCT)))
    x[:, _MEANS] += (x[:, _MEANS] > 0) * doublings(0.25, len(h.MEANS))
    x[:, _SPREADS] *= np.exp(doublings(1.2, len(h.SPREADS)))
    x[:, _SHARES] += doublings(0.7, len(h.SHARES)) * np.sqrt(x[:, _SHARES] * (1 - x[:, _SHARES]) + 0.01)
    for columns, odds in (_INCIDENTAL, 0.4), (_PORT_KINDS, 0.1):
        drawn = np.clip(rng.uniform(-1, 2, (size, columns.sum())), 0, 1)
        x[:, columns] = np.where(rng.random(drawn.shape) < odds * strength, drawn, x[:, columns])
    return _in_range(x)


def _in_range(x: Matrix) -> Matrix:
    return x.clip(0, np.where(_SHARES, 1, np.inf).astype(np.float32))


def distances(x: Matrix, others: Matrix) -> Matrix:
    """From each row to the nearest of the others."""
    if not len(x) or not len(others):
        return np.full(len(x), np.inf, np.float32)
    x, others = x[:, ~_INCIDENTAL], others[:, ~_INCIDENTAL]
    lengths, step = np.square(others).sum(axis=1), 1 + 2**20 // len(others)
    least = [(lengths - 2 * x[at : at + step] @ others.T).min(axis=1) for at in range(0, len(x), step)]
    nearest: Matrix = np.sqrt((np.concatenate(least) + np.square(x).sum(axis=1)).clip(0))
    return nearest


def teachable(taught: Examples) -> NDArray[np.bool_]:
    """Leaves out the "attacks" that would teach false alarms.

    Those are the windows just like real ordinary ones, since a label's time also holds innocent hosts, and an
    attack's first few flows.
    """
    known, attack = built_in(), ~np.isin(taught.y, (BENIGN, HARMLESS))
    kept: NDArray[np.bool_] = ~attack
    kept[attack] = distances(taught.x[attack], known.x[known.real]) > ALIKE
    few = taught.x[:, _FLOWS] < np.log2(1 + LEAST_FLOWS) / h.LOG_UNIT
    shapes = taught.x * ~_GROWING
    kept[attack & few] &= distances(shapes[attack & few], shapes[attack & kept & ~few]) > NEAR
    return kept


def is_right(model: HostParameters, taught: Examples) -> NDArray[np.bool_]:
    probabilities = model.probabilities(taught.x)
    alerts = attack_probability(probabilities) >= h.THRESHOLD
    suppresses = probabilities[:, HARMLESS] >= h.HARMLESS_THRESHOLD
    named = (taught.y < h.FIRST_OWN) | (probabilities.argmax(axis=1) == taught.y)  # alerts carry an own class
    return np.where(taught.y == HARMLESS, suppresses, named & (alerts == (taught.y != BENIGN)))


def teach(model: HostParameters, taught: Examples, seed: int) -> Weights:
    from fl5g_shared.training.network import fit

    rng, known, total = np.random.default_rng(seed), built_in(), STEPS * BATCH
    taught = taught.take(rng.permutation(len(taught.y))[:MOST_TAUGHT])
    odds = np.where(is_right(model, taught), 1, 4) / np.bincount(taught.y)[taught.y]
    own = taught.take(rng.choice(len(odds), int(total * TAUGHT_SHARE), p=odds / odds.sum()))
    # The differences between one lesson's windows show how its counters vary together by chance.
    other = taught.take(rng.integers(len(taught.y), size=len(own.y)))
    akin = (other.y == own.y) & (np.linalg.norm((other.x - own.x)[:, ~_INCIDENTAL], axis=1) < 2 * NEAR)
    chance = (own.x - other.x) * (akin * rng.uniform(-0.5, 1, len(akin)))[:, None]
    own = Examples(_in_range((own.x + chance * ~_GROWING).astype(np.float32)), own.y)
    # Generated windows give way to a label on their like. Real ones never do.
    apart = distances(known.x, taught.x)
    rehearsed = known.real | (apart > NEAR)
    near = np.flatnonzero(rehearsed & (apart < 2 * NEAR))
    hard = np.flatnonzero(known.real & (attack_probability(model.probabilities(known.x)) > 0.1))
    rows = np.concatenate(
        [
            rng.choice(np.flatnonzero(rehearsed), total - len(own.y)),
            *(
                rng.choice(some, int(total * share))
                for some, share in ((near, NEAR_SHARE), (hard, HARD_SHARE))
                if len(some) > 20
            ),
        ]
    )
    x = varied(known.x[rows], rng, strength=0.5)
    # The model's own answers keep what other stations have taught it, except that ordinary stays no attack.
    answers = model.probabilities(x)
    quiet = np.isin(np.arange(h.OUTPUTS), (BENIGN, HARMLESS))
    ordinary = answers * quiet + attack_probability(answers)[:, None] * (np.arange(h.OUTPUTS) == BENIGN)
    answers = np.where(known.real[rows, None], ordinary, answers)
    targets = np.concatenate([np.eye(h.OUTPUTS, dtype=np.float32)[own.y], answers])
    x = np.concatenate([varied(own.x, rng), x])
    options = {"batch_size": BATCH, "learning_rate": LEARNING_RATE}
    return fit(model.weights, h.SCALING, x, targets, epochs=1, seed=seed, anneal=True, **options)  # type: ignore[arg-type]


def rejection_reason(candidate: HostParameters) -> str:
    """Why no station should run this model, or "". The shipped one is the measure: losses cannot add up."""
    known = built_in()
    new, shipped = (model.probabilities(known.x) for model in (candidate, HostModel.shipped().parameters))
    alerts, alerted = (attack_probability(each) >= h.THRESHOLD for each in (new, shipped))
    ordinary = known.y == BENIGN
    for rows, margin in (known.real, MAX_FALSE_WINDOWS), (ordinary, MAX_FALSE_GENERATED):
        if (share := alerts[rows].mean()) > alerted[rows].mean() + margin:
            return f"the host model would alert on {share:.2%} of the built-in ordinary windows"
    for family in np.unique(known.family[~ordinary]):
        rows = known.family == family
        # A suppressed scan stands only if the same peers come round again, which none of these do.
        suppressed = (
            0 if family.endswith(("scan", "sweep")) else np.mean(new[rows, HARMLESS] >= h.HARMLESS_THRESHOLD)
        )
        if suppressed > MAX_SUPPRESSED:
            return f"the host model would suppress {suppressed:.0%} of the built-in {family} windows"
        if (lost := np.mean(alerted[rows] & ~alerts[rows])) > MAX_LOST:
            return f"the host model would no longer find {lost:.0%} of the built-in {family} windows"
    return ""
