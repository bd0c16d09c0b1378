"""From labelled flows to a model file. TensorFlow is imported only once the input has been read."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fl5g_lab.labelled import benign_rows, live_rows, paper_rows
from fl5g_shared.cli.command import GTPU_PORTS
from fl5g_shared.errors import ConfigError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.label_map import LabelMap
from fl5g_shared.flows.memory import Input
from fl5g_shared.flows.schema import CLASSES

if TYPE_CHECKING:
    from fl5g_lab.training import Trained

MAX_SEED = 2**32 - 1
MAX_PER_CLASS = 1_000_000

log = logging.getLogger(__name__)


def train(
    inputs: Sequence[Input],
    *,
    ordinary: Sequence[Input] = (),
    profile: str = "live",
    seed: int = 0,
    per_class: int | None = None,
    gtpu_ports: Sequence[int] = GTPU_PORTS,
    label_map: Path | None = None,
) -> bytes:
    if profile not in ("live", "paper"):
        raise ConfigError(f"--profile must be live or paper, not {profile!r}")
    if not 0 <= seed <= MAX_SEED:
        raise ConfigError(f"--seed must be from 0 to {MAX_SEED}")
    if per_class is not None and not (profile == "live" and 10 <= per_class <= MAX_PER_CLASS):
        raise ConfigError(f"--per-class is for the live profile, and must be from 10 to {MAX_PER_CLASS}")
    if ordinary and profile == "paper":
        raise ConfigError("--ordinary is for the live profile; the publication used no other traffic")
    labels = LabelMap.load(label_map)
    if profile == "paper":
        trained = _paper(inputs, seed, labels)
    else:
        flows = live_rows(inputs, labels=labels).flows
        trained = _live(flows, benign_rows(ordinary, None, gtpu_ports, labels), seed, per_class)

    from fl5g_shared.training.export import export

    return export(*trained)


def _live(flows: Flows, benign: Flows, seed: int, per_class: int | None) -> "Trained":
    _announce(flows, len(benign))

    from fl5g_lab.training import PER_CLASS, train_live

    return train_live(flows, benign, seed, per_class or PER_CLASS)


def _paper(inputs: Sequence[Input], seed: int, labels: LabelMap) -> "Trained":
    rows = paper_rows(inputs, labels=labels)
    _announce(rows.flows, 0)

    from fl5g_lab.training import train_paper

    return train_paper(rows, seed)


def _announce(flows: Flows, benign: int) -> None:
    counts = ", ".join(f"{name} {(flows.label == code).sum():,}" for code, name in enumerate(CLASSES))
    log.info(
        "training on %s labelled rows (%s) and %s ordinary ones", f"{len(flows):,}", counts, f"{benign:,}"
    )
