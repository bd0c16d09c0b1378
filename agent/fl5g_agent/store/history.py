"""What an operator can label later: a sample of recent flows and host windows, and incidents."""

import sqlite3
import time
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fl5g_agent.incidents.alert import Alert
from fl5g_agent.settings import HistorySettings
from fl5g_agent.store import samples, window_samples
from fl5g_agent.store.incidents import INCIDENTS, IncidentLog, Record
from fl5g_agent.store.reservoir import Reservoir
from fl5g_shared.database import Database, Writer, transaction
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.schema import BENIGN
from fl5g_shared.model.model import Verdicts

HISTORY = Database("history.db", samples.SCHEMA)
HOUR = 3600
PERIOD_SECONDS = 300
FLOWS_DELAY_SECONDS = 0.8
INCIDENTS_DELAY_SECONDS = 0.05
OPENING_SECONDS = 5
FLOWS_A_WINDOW, LEAST_WINDOWS = 20, 100  # a period keeps a window for so many flows of an hour's quota


class History:
    """Each hour has a quota. Each five minutes of an origin has two strata in it: attack and Benign verdicts.

    A stored flow carries its verdict in place of a label, and one with none is among the Benign. Only an
    operator can make it train.
    """

    def __init__(self, state_dir: Path, settings: HistorySettings) -> None:
        self._settings = settings
        self._reservoir = Reservoir(settings.flows_per_hour, _flagged, _hour_of)
        self._windows = window_samples.WindowQueue(
            max(settings.flows_per_hour // FLOWS_A_WINDOW, LEAST_WINDOWS)
        )
        self._incidents = IncidentLog(state_dir, settings)
        self._flow_writer = Writer(HISTORY, state_dir, self._write_flows, FLOWS_DELAY_SECONDS)
        self._incident_writer = Writer(INCIDENTS, state_dir, self._write_incidents, INCIDENTS_DELAY_SECONDS)
        self._left_open: list[Record] | None = None
        self._flows = self._stored_windows = 0

    def __enter__(self) -> Self:
        self._flow_writer.start()
        self._incident_writer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._incident_writer.stop()
        self._flow_writer.stop()

    def add(self, flows: Flows, verdicts: Verdicts, origin: str, now: float) -> None:
        if self._settings.keep_flows and len(flows):
            classified, period = flows.labelled(verdicts.classes), int(now // PERIOD_SECONDS)
            self._flow_writer.wake(urgent=self._reservoir.offer(classified, origin, period, now))

    def add_windows(self, windows: window_samples.Windows, origin: str, now: float) -> None:
        if self._settings.keep_flows:
            stratum = window_samples.Stratum(int(now // PERIOD_SECONDS), origin)
            self._flow_writer.wake(urgent=self._windows.offer(stratum, windows))

    def record(self, alert: Alert | None, eve_record: Record) -> None:
        """Note an alert, before it is sent. The close of one that a crash left open has no `alert`."""
        self._incidents.record(eve_record, alert.samples if alert else None, time.time())
        self._incident_writer.wake()

    def left_open(self) -> list[Record]:
        """The last record of each incident that the previous run did not close."""
        self._incident_writer.opened.wait(OPENING_SECONDS)
        return self._left_open or []

    def status(self) -> dict[str, Any]:
        return {
            "flows": self._flows,
            "windows": self._stored_windows,
            "shed": self._reservoir.dropped,
            "incidents_dropped": self._incidents.dropped,
            "error": self._incident_writer.error or self._flow_writer.error,
        }

    def _write_flows(self, db: sqlite3.Connection) -> None:
        now = time.time()
        first_hour = (now - self._settings.keep_flows) // HOUR if self._settings.keep_flows else np.inf
        with transaction(db):
            samples.remove(db, "pool < ?", first_hour)
            window_samples.remove(db, "quota < ?", first_hour * HOUR / PERIOD_SECONDS)
        self._windows.write(db)
        self._reservoir.write(db, now)
        self._flows, self._stored_windows = samples.count(db), window_samples.count(db)

    def _write_incidents(self, db: sqlite3.Connection) -> None:
        if self._left_open is None:
            self._left_open = self._incidents.recover(db)
        self._incidents.write(db, time.time())


def _flagged(flows: Flows) -> NDArray[np.int8]:
    return np.greater(flows.label, BENIGN).view(np.int8)


def _hour_of(period: int, kind: int) -> int:
    return period * PERIOD_SECONDS // HOUR
