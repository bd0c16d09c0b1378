"""Scoring a model file on flow files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl5g_lab.labelled import live_rows, ordinary_rows, paper_rows
from fl5g_lab.paper import PaperEncoding
from fl5g_shared.errors import ConfigError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.reader import Skipped
from fl5g_shared.model.model import Model, load_live
from fl5g_shared.model.scores import Scores


def evaluate(
    path: Path, labelled: Sequence[Path], ordinary: Sequence[Path], *, correct: bool = True
) -> dict[str, Any]:
    model, skipped = Model.load(path), Skipped()
    if model.info.profile == "paper":
        if ordinary:
            raise ConfigError("--ordinary is for models of the live profile")
        rows, relabelled = paper_rows(labelled, skipped), 0
        x = PaperEncoding(model.info.features, model.scaling).encode(rows)
        scores = Scores.of(rows.labels, model.probabilities(x).argmax(axis=1))
    else:
        model = load_live(path)
        flows, relabelled = live_rows(labelled, correct=correct, skipped=skipped)
        scores = score(model, Flows.concat([flows, ordinary_rows(ordinary, skipped)]))
    return {
        "profile": model.info.profile,
        "relabelled": relabelled,
        "skipped": skipped.rows,
        **scores.to_dict(),
    }


def score(model: Model, flows: Flows) -> Scores:
    return Scores.of(flows.label, model.classify(flows).classes)
