"""`fl5g.detect`"""

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl5g._inputs import Data, File, Model, inputs_of, is_frame, model_of, path_of, ports_of
from fl5g._logs import collected_warnings
from fl5g_agent.offline import Detector, file_origin, verdict_columns
from fl5g_agent.settings import AgentSettings
from fl5g_shared.cli.config import load
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.label_map import LabelMap
from fl5g_shared.flows.memory import ROW, InMemory
from fl5g_shared.flows.sources import Sources
from fl5g_shared.model.model import DEFAULT_MODEL, load_live
from fl5g_shared.rules.allow import read_rules


@dataclass(frozen=True, eq=False, repr=False)
class Detection:
    """What `detect` found."""

    alerts: list[dict[str, Any]]  # EVE records, as `fl5g-agent detect` prints them
    verdict_table: pa.Table  # `verdicts`, always as Arrow
    rejected: int  # rows that could not be read, and so have no verdict
    warnings: list[str]  # why each was rejected, what the format lacks, and the like
    _index: Any = field(default=None)  # of the frame, if the input was one

    @cached_property
    def verdicts(self) -> Any:
        """A row for each flow, in input order: a pandas frame, or an Arrow table where pandas is missing.

        Its columns are `class`, `confidence` and `row`, and with several inputs `input`. For one frame it has
        that frame's index, so `frame.join(result.verdicts)` works.
        """
        if importlib.util.find_spec("pandas") is None:
            return self.verdict_table
        frame = self.verdict_table.to_pandas()
        if "input" not in frame:
            rows = frame["row"].to_numpy()
            frame.index = rows if self._index is None else self._index.take(rows)
        return frame

    def __repr__(self) -> str:
        counts = f"{len(self.verdict_table)} flows, {self.rejected} rejected, {len(self.alerts)} alerts"
        return f"<Detection: {counts}, {len(self.warnings)} warnings>"


def detect(
    data: Data,
    *,
    model: Model | File | None = None,
    rules: File | None = None,
    rules_only: bool = False,
    allow: File | None = None,
    subscriber_nets: str | Sequence[str] = (),
    config: File | None = None,
    label_map: File | None = None,
    gtpu_ports: Sequence[int] = (),
) -> Detection:
    """Find attacks, as `fl5g-agent detect` does. Each input's incidents are closed at its end.

    Args:
        model: one from `train`, or an .onnx file; by default the shipped one.
        rules: a TOML file that adds to the detection rules, or changes them.
        rules_only: leave out the host model.
        allow: a TOML file of allow rules.
        subscriber_nets: the pools of subscribers' addresses, such as "10.45.0.0/16".
        config: an agent's configuration file, which the other options override.
        label_map: a TOML file that gives other data sets' labels a class.
        gtpu_ports: UDP ports that carry GTP-U in captures, besides 2152.
    """
    nets = [subscriber_nets] if isinstance(subscriber_nets, str) else list(map(str, subscriber_nets))
    flags = {"rules": path_of(rules), "rules_only": rules_only or None, "subscriber_nets": nets or None}
    settings = load(AgentSettings, path_of(config), {f"incidents.{key}": one for key, one in flags.items()})
    inputs, allowed = inputs_of(data), path_of(allow)
    tables = {one.name for one in inputs if isinstance(one, InMemory)}
    alerts: list[dict[str, Any]] = []
    verdicts: list[pa.RecordBatch] = []
    rows: list[NDArray[np.int64]] = []
    names, sizes = [], []
    with collected_warnings() as warnings:
        detector = Detector(
            settings,
            load_live(model_of(model) or settings.model or DEFAULT_MODEL),
            read_rules(allowed) if allowed else (),
            lambda batch: verdicts.append(verdict_columns(batch)),
            lambda line: alerts.append(msgspec.json.decode(line)),
        )
        for source in Sources(inputs, ports_of(gtpu_ports), labels=LabelMap.load(path_of(label_map))):
            origin, before = source.name if source.name in tables else file_origin(source), len(rows)
            detector.run(source._replace(batches=_noting_rows(source.batches, rows)), origin)
            names.append(source.name)
            sizes.append(sum(map(len, rows[before:])))
    table = pa.Table.from_batches(verdicts).append_column("row", pa.array(np.concatenate(rows)))
    if len(inputs) > 1:
        table = table.append_column("input", pa.array(names).take(np.repeat(np.arange(len(names)), sizes)))
    lone: Any = data[0] if isinstance(data, list | tuple) else data
    return Detection(alerts, table, detector.rejected, warnings, lone.index if is_frame(lone) else None)


def _noting_rows(batches: Iterator[ParsedBatch], rows: list[NDArray[np.int64]]) -> Iterator[ParsedBatch]:
    """Each flow's position in its table, or among its file's flows."""
    count = 0
    for parsed in batches:
        if size := len(parsed.flows):
            rows.append(
                np.arange(count, count + size) if parsed.extra is None else parsed.extra[ROW].to_numpy()
            )
            count += size
        yield parsed
