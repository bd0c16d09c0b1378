"""Whether a station should take a candidate model, by its hold-out and by synthetic flows."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from fl5g_shared.flows.schema import BENIGN, CLASSES
from fl5g_shared.model.parameters import ModelParameters
from fl5g_shared.model.scores import Scores
from fl5g_shared.training.dataset import Examples
from fl5g_shared.training.local import misclassified
from fl5g_shared.training.synthetic import synthetic_flows

HOLD_OUT_MARGIN = 0.02
STANDARD_ERRORS = 2
SYNTHETIC_PER_CLASS = 200
MIN_SYNTHETIC_ACCURACY, MIN_HOLD_OUT_ACCURACY = 0.6, 0.9  # a current model below both is not protected
MIN_SYNTHETIC_RECALL = 0.8  # a class is not checked if the current model's recall is below this
SYNTHETIC_MARGINS = np.where(np.arange(len(CLASSES)) == BENIGN, 0.1, 0.3)
# Against the federation's best. Right labels cost up to 0.06, as some generated attack flows look ordinary.
# Real attack flows vary less than these, so a loss of 0.25 here can be all of them.
BEST_MARGINS = np.where(np.arange(len(CLASSES)) == BENIGN, 0.1, 0.08)
MIN_MISCLASSIFIED = 10
MIN_CORRECTION = 0.05

Shares = NDArray[np.float64]


def score(model: ModelParameters, rows: Examples) -> Scores:
    return Scores.of(rows.y, model.classes(rows.x))


def binary_recall(scores: Scores) -> NDArray[np.float64]:
    """For each class, the share of its rows that is on the right side of Benign or attack."""
    passed: NDArray[np.float64] = scores.confusion[:, BENIGN] / np.maximum(scores.confusion.sum(axis=1), 1)
    return np.where(np.arange(len(CLASSES)) == BENIGN, passed, 1 - passed)


def check_finite(model: ModelParameters) -> None:
    """Raise ModelError if the outputs overflow, as they may with finite weights and an absurd scaling."""
    if model.is_live:
        model.probabilities(_synthetic_test_set().x)


def rejection_reason(candidate: ModelParameters, current: ModelParameters, held_out: Examples) -> str:
    """How the candidate is clearly worse, or "" if it is not."""
    new, now = score(candidate, held_out), score(current, held_out)
    if _is_trained(current):
        return _worse_on_hold_out(new, now) or _worse_on_synthetic(candidate, current)
    # A barely trained model is right by chance, and protecting that would stop the fleet from learning.
    return _worse_on_hold_out(new, now) if now.accuracy >= MIN_HOLD_OUT_ACCURACY else ""


def with_best_recall(model: ModelParameters) -> ModelParameters:
    """The model, with the recall that later ones are held to, so that small losses cannot add up.

    A model that is already far below the best was an operator's choice, and sets the measure anew.
    """
    best: tuple[float, ...] = ()
    if _is_trained(model):
        now = _synthetic_recall(model)
        earlier = np.array(model.info.best_recall) if len(model.info.best_recall) == len(now) else now
        best = tuple(np.where(_is_lost(now, earlier, BEST_MARGINS), now, np.maximum(now, earlier)).tolist())
    return structs.replace(model, info=structs.replace(model.info, best_recall=best))


def below_best(model: ModelParameters, best: Sequence[float]) -> str:
    """The class on which the model falls furthest below the federation's best, or "". It needs no labels."""
    if not model.is_live or len(best) != len(CLASSES):
        return ""
    return _worst_loss(_synthetic_recall(model), np.array(best), BEST_MARGINS, "the federation's best")


def has_corrections(model: ModelParameters, training: Examples) -> bool:
    return model.is_live and len(misclassified(model, training)) >= MIN_MISCLASSIFIED


def is_correcting(candidate: ModelParameters, current: ModelParameters, training: Examples) -> bool:
    """Whether the candidate gains on the current model's false alarms and misses.

    A few dozen of those hardly show in a hold-out of thousands, yet they are what an operator labelled for.
    """
    if not has_corrections(current, training):
        return False
    wrong = training.take(misclassified(current, training))
    return _loss(candidate, wrong) < (1 - MIN_CORRECTION) * _loss(current, wrong)


def _loss(model: ModelParameters, rows: Examples) -> float:
    likelihood = model.probabilities(rows.x)[np.arange(len(rows.y)), rows.y]
    return float(-np.log(np.maximum(likelihood, np.finfo(np.float32).tiny)).mean())


def _worse_on_hold_out(candidate: Scores, current: Scores) -> str:
    """Clearly worse is by more than the margin, and by more than chance would explain in so many rows."""
    errors, errors_now = (one.rows - int(one.confusion.trace()) for one in (candidate, current))
    chance = STANDARD_ERRORS * math.sqrt(errors + errors_now)
    if errors - errors_now > max(HOLD_OUT_MARGIN * current.rows, chance):
        return f"hold-out accuracy would fall from {current.accuracy:.1%} to {candidate.accuracy:.1%}"
    return ""


def _worse_on_synthetic(candidate: ModelParameters, current: ModelParameters) -> str:
    new, now = _synthetic_recall(candidate), _synthetic_recall(current)
    loss = _worst_loss(new, now, SYNTHETIC_MARGINS, "the current one")
    loss = loss or below_best(candidate, candidate.info.best_recall)
    if candidate.info.federation == current.info.federation:
        loss = loss or below_best(candidate, current.info.best_recall)
    return loss and f"the new model {loss}; keeping the current model"


def _worst_loss(new: Shares, old: Shares, margins: Shares, whose: str) -> str:
    losses = (old - new) * _is_lost(new, old, margins)
    if not losses.any():
        return ""
    label = losses.argmax()
    return (
        f"{'passes' if label == BENIGN else 'detects'} {new[label]:.0%} of the built-in {CLASSES[label]} "
        f"test flows, and {whose} {old[label]:.0%}"
    )


def _is_lost(new: Shares, old: Shares, margins: Shares) -> NDArray[np.bool_]:
    return (old >= MIN_SYNTHETIC_RECALL) & (old - new > margins)


def _is_trained(model: ModelParameters) -> bool:
    return model.is_live and score(model, _synthetic_test_set()).accuracy >= MIN_SYNTHETIC_ACCURACY


def _synthetic_recall(model: ModelParameters) -> Shares:
    return binary_recall(score(model, _synthetic_test_set()))


@functools.cache
def _synthetic_test_set() -> Examples:
    return Examples.of(synthetic_flows(np.random.default_rng(0), SYNTHETIC_PER_CLASS))
