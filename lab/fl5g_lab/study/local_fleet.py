"""Stations in this process. They get the same encoded messages, and run the same code, as deployed ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fl5g_shared.federation.examples import Examples
from fl5g_shared.federation.rounds import Failure, Labels
from fl5g_shared.federation.snapshot import Snapshot
from fl5g_shared.federation.station import answer
from fl5g_shared.vocabulary import CLASSES


@dataclass
class LocalStation:
    rows: Examples
    model: Snapshot
    pinned: bool = False

    def labels(self) -> Labels:
        counts = sum(np.bincount(part.y, minlength=len(CLASSES)) for part in self.rows)
        return Labels(tuple(np.asarray(counts).tolist()), revision=str(counts))

    def examples(self) -> Examples:
        return self.rows

    def current(self) -> Snapshot:
        return self.model

    def install(self, model: Snapshot) -> None:
        self.model = model


@dataclass
class LocalFleet:
    members: dict[str, LocalStation]

    def stations(self) -> Sequence[str]:
        return list(self.members)

    def ask(self, requests: Mapping[str, bytes]) -> dict[str, bytes | Failure]:
        return {name: answer(request, self.members[name]) for name, request in requests.items()}
