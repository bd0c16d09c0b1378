"""Keeps a SuperLink running, and at most one run on it."""

import time
from dataclasses import dataclass
from pathlib import Path

from fl5g_coordinator.link.order import Order
from fl5g_coordinator.link.superlink import LoopbackTls, SuperLink
from fl5g_shared.errors import StateError
from fl5g_shared.federation.flower_process import FlowerProcess
from fl5g_shared.process.cpu_usage import CpuMonitor

CHECK_EVERY = 5.0
SILENCE = 60.0  # a SuperLink that does not respond for this long, not counting waits for a core, is frozen
RESTART_PAUSE = 2.0
MAX_RUNS = 100  # Flower keeps every run's record and log, and every node's; a new SuperLink forgets them


@dataclass
class Run:
    id: int
    order: Order
    server_app: FlowerProcess


class Keeper:
    """Only `link` is for other threads. It is None while no SuperLink responds."""

    def __init__(self, scratch: Path) -> None:
        self.tls = LoopbackTls(scratch)
        self.link: SuperLink | None = None
        self.run: Run | None = None
        self._scratch = scratch
        self._started: SuperLink | None = None
        self._cpu = CpuMonitor()
        self._responded = self._cpu.latest
        self._next_check = 0.0

    def tend(self) -> None:
        """Raise if the SuperLink has failed; a later call starts another."""
        now = time.monotonic()
        if self._started and self._started.process.exit_code is not None:
            self._fail(self._started.process.obituary())
        if now < self._next_check:
            return
        if self._started is None:
            self._started = SuperLink(self._scratch, self.tls)
            self._cpu = CpuMonitor(self._started.process.pid)
            self._responded = self._cpu.latest
        elif self._started.runs >= MAX_RUNS and self.run is None:
            self.close()
        elif self._started.responds():
            self.link, self._responded, self._next_check = (
                self._started,
                self._cpu.sample(),
                now + CHECK_EVERY,
            )
            if self.run:
                self.link.extend_start(self.run.id)
        elif self._cpu.sample().since(self._responded) > SILENCE:
            self._fail("the SuperLink stopped responding")

    def start_run(self, order: Order) -> None:
        assert self.link
        run_id, server_app = self.link.submit(order.environment())
        self.run = Run(run_id, order, server_app)

    def end_run(self) -> None:
        if run := self.run:
            self.run = None
            run.server_app.stop()
            if self.link:
                self.link.end(run.id)

    def close(self) -> None:
        self.link = None
        self.end_run()
        if self._started:
            self._started.stop()
            self._started = None

    def _fail(self, reason: str) -> None:
        self.close()
        self._next_check = time.monotonic() + RESTART_PAUSE
        raise StateError(f"{reason}; starting another")
