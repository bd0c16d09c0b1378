"""The ledger and the checkpoint, which the ServerApp and the commands write, as last seen on disk."""

from pathlib import Path

from fl5g_coordinator.learning.ledger import LEDGER_FILE, RoundRecord, read_ledger
from fl5g_coordinator.learning.model_store import ModelStore


class Progress:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._store = ModelStore(state_dir)
        self._stamps = self._stamp()
        self.ledger = read_ledger(state_dir)
        self.checkpoint = self._store.checkpoint()

    def refresh(self) -> list[RoundRecord]:
        """Read whatever has changed, and give the rounds that are new."""
        if (stamps := self._stamp()) == self._stamps:
            return []
        known = {record.started for record in self.ledger.rounds}
        self.ledger, self.checkpoint = read_ledger(self._state_dir), self._store.checkpoint()
        self._stamps = stamps
        return [record for record in self.ledger.rounds if record.started not in known]

    def _stamp(self) -> list[tuple[int, int]]:
        paths = self._state_dir / LEDGER_FILE, self._state_dir / "models/checkpoint"
        return [
            (found.st_ino, found.st_mtime_ns) for found in (path.stat() for path in paths if path.exists())
        ]
