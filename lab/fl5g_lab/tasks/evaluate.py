"""Scoring a model's verdicts on labelled flows, or its incidents on a manifest of captures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl5g_lab.labelled import benign_rows, live_rows, paper_rows
from fl5g_lab.manifest import is_manifest, read_manifest
from fl5g_lab.paper import PaperEncoding
from fl5g_shared.cli.command import GTPU_PORTS
from fl5g_shared.errors import ConfigError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.label_map import LabelMap
from fl5g_shared.flows.memory import InMemory, Input
from fl5g_shared.flows.reader import Skipped
from fl5g_shared.model.model import DEFAULT_MODEL, Model, load_live
from fl5g_shared.model.scores import Scores


def evaluate(
    inputs: Sequence[Input],
    *,
    model: Path | bytes | None = None,
    manifest: Path | None = None,
    ordinary: Sequence[Input] = (),
    as_released: bool = False,
    gtpu_ports: Sequence[int] = GTPU_PORTS,
    label_map: Path | None = None,
) -> dict[str, Any]:
    """What `--json` prints. Only the result for a manifest has `totals`."""
    if manifest and (inputs or ordinary or as_released or label_map):
        raise ConfigError("--manifest takes no other files, nor --as-released or --label-map")
    if not inputs and not ordinary and not manifest:
        raise ConfigError("name at least one file to score")
    source = model or DEFAULT_MODEL
    lone = inputs[0] if len(inputs) == 1 and not ordinary else None
    if lone and not isinstance(lone, InMemory) and is_manifest(Path(lone)):
        manifest = Path(lone)
    if manifest:
        from fl5g_lab.incident_scores import score_manifest

        return score_manifest(read_manifest(manifest), load_live(source), gtpu_ports)
    loaded, skipped, labels = Model.load(source), Skipped(), LabelMap.load(label_map)
    if (profile := loaded.info.profile) == "paper":
        if ordinary:
            raise ConfigError("--ordinary is for models of the live profile")
        rows, relabelled = paper_rows(inputs, skipped, labels), 0
        x = PaperEncoding(loaded.info.features, loaded.scaling).encode(rows)
        scores = Scores.of(rows.labels, loaded.probabilities(x).argmax(axis=1))
    else:
        loaded = load_live(source)
        flows, relabelled = live_rows(inputs, correct=not as_released, skipped=skipped, labels=labels)
        flows = Flows.concat([flows, benign_rows(ordinary, skipped, gtpu_ports, labels)])
        scores = Scores.of(flows.label, loaded.classify(flows).classes)
    unknown = {"unknown_labels": skipped.labels.total, "commonest_unknown_labels": skipped.labels.commonest()}
    return {
        "profile": profile,
        "relabelled": relabelled,
        "skipped": skipped.rows,
        **unknown,
        **scores.to_dict(),
    }
