"""The labelled rows of some files, as each profile takes them."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl5g_lab.paper import PaperRows, read_paper
from fl5g_shared.cli.command import GTPU_PORTS
from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.label_map import SHIPPED, LabelMap
from fl5g_shared.flows.memory import Input
from fl5g_shared.flows.reader import Skipped, usable_batches
from fl5g_shared.flows.schema import BENIGN, UNLABELLED
from fl5g_shared.flows.sources import Sources

log = logging.getLogger(__name__)


class Labelled(NamedTuple):
    flows: Flows
    relabelled: int


def live_rows(
    paths: Sequence[Input],
    *,
    correct: bool = True,
    skipped: Skipped | None = None,
    labels: LabelMap = SHIPPED,
) -> Labelled:
    """Corrected file by file, since one may bear 5G-NIDD's labels and the next an operator's."""
    batches, relabelled = [], 0
    for name, _, parts in Sources(paths, labels=labels):
        flows, count = Flows.concat([parsed.flows for parsed in usable_batches(parts, name, skipped)]), 0
        flows = _once(flows)
        if correct:
            flows, count = flows.corrected()
        batches.append(flows.take(_with_labels(flows, name)))
        relabelled += count
    if relabelled:
        log.info("relabelled %d Benign rows as UDPFlood: 5G-NIDD mislabels one flood", relabelled)
    return Labelled(Flows.concat(batches), relabelled)


def benign_rows(
    paths: Sequence[Input],
    skipped: Skipped | None = None,
    gtpu_ports: Sequence[int] = GTPU_PORTS,
    labels: LabelMap = SHIPPED,
) -> Flows:
    """Flows that the user vouches for, labelled Benign. One with an unknown label may be an attack."""
    batches = []
    for name, _, parts in Sources(paths, gtpu_ports, labels=labels):
        kept = Flows.concat(list(map(_without_unknown_labels, usable_batches(parts, name, skipped))))
        if not len(kept):
            raise InputError(
                f"{name}: every row has an unknown label; give those that are Benign in --label-map"
            )
        batches.append(_once(kept))
    flows = Flows.concat(batches)
    if attacks := np.count_nonzero(flows.label > BENIGN):
        raise InputError(
            f"--ordinary was given {attacks} rows labelled as attacks; give those files before it"
        )
    return flows.labelled(BENIGN)


def paper_rows(
    paths: Sequence[Input], skipped: Skipped | None = None, labels: LabelMap = SHIPPED
) -> PaperRows:
    rows = read_paper(paths, skipped, labels)
    return rows.take(_with_labels(rows.flows, ", ".join(map(str, paths))))


def _once(flows: Flows) -> Flows:
    return flows if (rows := flows.distinct()) is None else flows.take(rows)


def _without_unknown_labels(parsed: ParsedBatch) -> Flows:
    text = parsed.label_text
    return parsed.flows if text is None else parsed.flows.take(text.is_null().to_numpy(zero_copy_only=False))


def _with_labels(flows: Flows, name: str) -> NDArray[np.bool_]:
    labelled: NDArray[np.bool_] = flows.label != UNLABELLED
    if not labelled.any():
        raise InputError(
            f"{name}: no row has a label that is one of the classes. Put them in a `Class` column, or give "
            "other labels a class with --label-map. If it is all ordinary traffic, give it with --ordinary "
            "(live profile only)"
        )
    if not labelled.all():
        log.warning("%s: %d rows without a label are left out", name, len(flows) - labelled.sum())
    return labelled
