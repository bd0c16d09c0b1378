"""Handing each alert to every output, without waiting for any."""

import sqlite3
import time
from pathlib import Path
from typing import Any, Self

from fl5g_agent.outputs.courier import Courier
from fl5g_agent.outputs.rotated_file import RotatedFile
from fl5g_agent.outputs.settings import FileSettings, OutputSettings, SyslogSettings, WebhookSettings
from fl5g_agent.outputs.sink import STDOUT, Descriptor, Sink
from fl5g_agent.outputs.spool import SPOOL, Spool
from fl5g_agent.outputs.syslog import Syslog
from fl5g_agent.store.writer import Writer

SPOOL_DELAY_SECONDS = 0.25
RESTORE_SECONDS = 5
DRAIN_SECONDS = 2
HANDOVER_SECONDS = 0.05


class Outputs:
    """Spools go by the kind of output, so alerts that wait for a wrong address follow its correction."""

    def __init__(self, state_dir: Path, settings: OutputSettings) -> None:
        self._state_dir, self._settings = state_dir, settings
        self._spools = {name: Spool(name, _spool_bytes(settings)) for name in _chosen(settings)}
        self._couriers: dict[str, Courier] = {}
        self._writer = Writer(SPOOL, state_dir, self._mirror, SPOOL_DELAY_SECONDS)

    def __enter__(self) -> Self:
        self._writer.start()
        self._writer.opened.wait(RESTORE_SECONDS)
        self.replace(self._settings)
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + DRAIN_SECONDS
        for courier in self._couriers.values():
            courier.drain(deadline)
        for courier in self._couriers.values():
            courier.stop(HANDOVER_SECONDS)
        self._writer.stop()

    def send(self, eve_line: bytes) -> None:
        """Queue one EVE record, with or without its newline."""
        line = eve_line.rstrip(b"\n")
        for name in self._couriers:
            self._spools[name].put(line)
        self._writer.wake()

    def replace(self, settings: OutputSettings) -> None:
        """Change to new settings. Outputs whose own settings are the same carry on undisturbed."""
        before, after = _chosen(self._settings), _chosen(settings)
        couriers = {}
        for name, courier in self._couriers.items():
            if before[name] == after.get(name):
                couriers[name] = courier
            else:
                courier.stop(HANDOVER_SECONDS)
        for name, chosen in after.items():
            spool = self._spools.setdefault(name, Spool(name, _spool_bytes(settings)))
            spool.max_bytes = _spool_bytes(settings)
            if name not in couriers:
                couriers[name] = Courier(name, spool, self._sink(chosen), self._writer.wake)
        self._settings, self._couriers = settings, couriers
        self._writer.wake(hurry=True)

    def status(self) -> dict[str, Any]:
        outputs = {}
        for name, courier in self._couriers.items():
            spool = self._spools[name]
            counters = {"sent": spool.sent, "waiting": len(spool), "dropped": spool.dropped}
            outputs[name] = {**counters, "error": courier.error}
        errors = [f"{name}: {output['error']}" for name, output in outputs.items() if output["error"]]
        return {**outputs, "error": "; ".join(filter(None, [*errors, self._writer.error])) or None}

    def _sink(self, settings: object) -> Sink:
        match settings:
            case FileSettings():
                return RotatedFile(settings, self._state_dir)
            case SyslogSettings():
                return Syslog(settings)
            case WebhookSettings():
                from fl5g_agent.outputs.webhook import Webhook  # loads TLS, which most agents do not need

                return Webhook(settings)
        return Descriptor(STDOUT)

    def _mirror(self, db: sqlite3.Connection) -> None:
        for spool in list(self._spools.values()):
            spool.mirror(db)


def _chosen(settings: OutputSettings) -> dict[str, object]:
    others = {"file": settings.file, "syslog": settings.syslog, "webhook": settings.webhook}
    stdout = not any(others.values()) if settings.stdout is None else settings.stdout
    return {name: chosen for name, chosen in {"stdout": stdout, **others}.items() if chosen}


def _spool_bytes(settings: OutputSettings) -> int:
    return int(settings.spool_megabytes * 1e6)
