"""The round loop with many stations in one process: `python -m benchmarks.rounds [STATIONS...]`.

Stations hold generated flows and answer in turn. The coordinator's own cost is measured apart from theirs, by
running the same rounds again on their recorded replies. The last round counts.
"""

import logging
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from benchmarks.measuring import report
from fl5g_coordinator.training.rounds import RoundLoop
from tests.learning import Trial, generated, shipped

PER_CLASS, ROUNDS = 300, 2
FIRST = shipped()


class Recording:
    """An exchange that gives a fresh copy of the replies that a request got when it was first made."""

    def __init__(self, fleet):
        self.stations, self._fleet, self._replies = fleet.stations, fleet, {}

    def ask(self, requests):
        key = hash(tuple(requests.items()))
        if key not in self._replies:
            self._replies[key] = self._fleet.ask(requests)
        return {name: bytes(bytearray(reply)) for name, reply in self._replies[key].items()}


def last_round(exchange):
    with tempfile.TemporaryDirectory() as folder:
        coordinator = Trial(Path(folder), FIRST, rounds=ROUNDS)
        rounds = RoundLoop(Path(folder), exchange, coordinator.settings).run()
        *_, (_, began), (record, ended) = ((record, time.process_time()) for record in rounds)
        return record, ended - began


def measure(stations):
    with tempfile.TemporaryDirectory() as folder:
        fleet = Trial(Path(folder), FIRST)
    for number in range(stations):
        fleet.join(f"station{number}", generated(number, PER_CLASS))
    exchange = Recording(fleet)
    record, everything = last_round(exchange)
    _, coordinator = last_round(exchange)
    tracemalloc.start()
    last_round(exchange)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert record.outcome == "accepted" and len(record.trained) == stations
    return {
        "CPU of a round, all stations in turn": f"{everything:.2f} s",
        "of which the coordinator": f"{coordinator:.3f} s",
        "bytes sent": f"{record.bytes_sent:,}",
        "bytes received": f"{record.bytes_received:,}",
        "coordinator's peak allocation": f"{peak / 1e6:.1f} MB",
    }


if __name__ == "__main__":
    logging.disable(logging.INFO)
    measure(1)  # imports TensorFlow and traces the training step
    for stations in map(int, sys.argv[1:] or (2, 8, 100)):
        for what, figure in measure(stations).items():
            report(f"{stations} stations: {what}", figure)
