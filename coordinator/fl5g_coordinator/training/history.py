"""What the coordinator knows of each station, and the history of rounds."""

from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from fl5g_shared.formats import Stored

HISTORY_FILE = "ledger.json"
KEPT_ROUNDS = 200
FORGET_AFTER = 90 * 86400

# "overtaken": an operator replaced or pinned the global model during the round.
# "failed": the user's own strategy raised, or gave weights that cannot be used.
Outcome = Literal["accepted", "refused", "no quorum", "no updates", "overtaken", "failed"]


class StationRecord(Struct):
    last_contact: float | None = None
    model_version: int | None = None
    pinned: bool = False
    labels: dict[str, int] = field(default_factory=dict)
    accuracy: float | None = None  # of the model that it runs, on its hold-out
    false_alarm_rate: float | None = None
    last_error: str | None = None
    last_error_at: float | None = None
    revision: str = ""  # of its labels
    trained_revision: str = field(default="", name="learnt")  # the revision that the last run trained on
    refused: int | None = None  # the last version that it would not take
    labels_refused: str | None = None  # why its update was dropped, in the last round that it answered
    refused_revision: str = ""  # of its labels in that round


class RoundRecord(Struct):
    started: float
    number: int  # within its run
    strategy: str
    outcome: Outcome = "no quorum"
    version: int | None = None
    seconds: float = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    trained: list[str] = field(default_factory=list)
    taught: list[str] = field(default_factory=list)  # those of them whose host weights were used
    skipped: list[str] = field(default_factory=list, name="sat_out")
    failed: dict[str, str] = field(default_factory=dict)  # by station, why it gave no usable reply
    dropped: dict[str, str] = field(default_factory=dict)  # why its update was left out
    refusals: dict[str, str] = field(default_factory=dict)  # why it would not take the model
    accuracy: float | None = None  # of the round's model, on all hold-outs together
    previous_accuracy: float | None = None
    false_alarm_rate: float | None = None
    improved: bool = field(default=False, name="gained")
    error: str = ""  # why it failed


class RoundHistory(Stored):
    WHAT = "a history of rounds; it can be removed"
    MAX_BYTES = 2**27

    stations: dict[str, StationRecord] = field(default_factory=dict)
    rounds: list[RoundRecord] = field(default_factory=list)
    total_rounds: int = 0  # those that are no longer kept included


def read_history(state_dir: Path) -> RoundHistory:
    path = state_dir / HISTORY_FILE
    return RoundHistory.read(path) if path.exists() else RoundHistory()


def write_history(state_dir: Path, history: RoundHistory, now: float) -> None:
    """Save the history, less its oldest rounds and the stations that have long been silent."""
    del history.rounds[:-KEPT_ROUNDS]
    for name, station in list(history.stations.items()):
        if now - max(station.last_contact or 0, station.last_error_at or 0) > FORGET_AFTER:
            del history.stations[name]
    history.write(state_dir / HISTORY_FILE)
