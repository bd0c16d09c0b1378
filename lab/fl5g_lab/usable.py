"""Reading files to learn from or to score on, where a few good rows must not stand for a bad file."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fl5g_shared.errors import InputError
from fl5g_shared.flows import Flows
from fl5g_shared.reading.files import Extra, Reading, read_flows


@dataclass
class Skipped:
    """A count of bad rows, over several files."""

    rows: int = 0


def usable_readings(path: Path, skipped: Skipped | None, extra: Extra = None) -> Iterator[Reading]:
    good = bad = 0
    for reading in read_flows(path, extra):
        good += len(reading.flows)
        bad += reading.rejected
        if len(reading.flows):
            yield reading
    if bad > good:
        raise InputError(f"{path}: {bad} of its {good + bad} rows cannot be used, for the causes given above")
    if skipped:
        skipped.rows += bad


def usable_flows(path: Path, skipped: Skipped | None) -> Flows:
    return Flows.concat([reading.flows for reading in usable_readings(path, skipped)])
