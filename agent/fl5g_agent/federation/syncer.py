"""The thread that syncs with the coordinator: it reports, takes the policy, and carries out reviews."""

import logging
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from fl5g_agent.federation import client, policy
from fl5g_agent.federation.reports import Reports, health_of, without_addresses
from fl5g_agent.models import class_named
from fl5g_agent.settings import AgentSettings
from fl5g_agent.store import labelling, labels
from fl5g_shared.errors import ConfigError, Fl5gError, StateError
from fl5g_shared.federation import sync
from fl5g_shared.federation.kit import Kit
from fl5g_shared.federation.sync import Health, Review, ReviewResult, SyncReply, SyncRequest
from fl5g_shared.service import status_socket

PAUSE = 0.25  # after an alert, for it to be stored and for others to join it
STATUS_SECONDS = 2.0
STOP_SECONDS = 1.0
NOT_STORED = "the coordinator cannot store them; `fl5g-coordinator status` says why"

log = logging.getLogger(__name__)


class Syncer:
    """Idle until the first `wake`, and until the station has joined. Detection never waits for it."""

    def __init__(self, state_dir: Path, settings: AgentSettings) -> None:
        self._state_dir, self.settings = state_dir, settings
        self._reports = Reports(state_dir, settings.federation.share)
        self._store = ""
        self._health = Health()
        self._results: tuple[ReviewResult, ...] = ()
        self._last_sync: float | None = None
        self._error: str | None = None
        self._woken, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="sync", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Its last sync reports the incidents that the stop has closed, if the coordinator is quick."""
        self._stopping.set()
        self.wake()
        self._thread.join(STOP_SECONDS)

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def status(self) -> dict[str, Any]:
        error = (
            self._error if self._thread.is_alive() else "it has crashed; see the log, and restart the agent"
        )
        return {"last_sync": self._last_sync, "waiting": self._reports.waiting, "error": error}

    def _run(self) -> None:
        self._woken.wait()  # an agent that fails as it starts must not count as online
        while not self._stopping.is_set():
            try:
                if kit := client.joined(self._state_dir):
                    self._sync_while_joined(kit)
                self._error = None
            except (Fl5gError, OSError) as error:
                self._set_error(str(error))
            self._stopping.wait(sync.PERIOD)

    def _sync_while_joined(self, kit: Kit) -> None:
        with closing(client.Connection(kit)) as connection:
            while client.joined(self._state_dir) == kit:
                self._woken.clear()
                last = self._stopping.is_set()
                request, unreadable = self._request()
                reply = connection.call(sync.PATH, request, SyncReply, sync.MAX_BYTES)
                more = reply.stored and self._take(reply) and not unreadable
                if reply.policy:
                    policy.receive(self._state_dir, self.settings, reply.policy)
                self._last_sync = time.time()
                self._set_error(unreadable or (None if reply.stored else NOT_STORED))
                if last:
                    return
                if more or reply.policy or self._woken.wait(sync.PERIOD):
                    self._stopping.wait(PAUSE)

    def _set_error(self, error: str | None) -> None:
        if error and error != self._error:
            log.warning("incident reports wait: %s", error)
        self._error = error

    def _request(self) -> tuple[SyncRequest, str | None]:
        """And the error, if the incidents cannot be read. The station is then heard all the same."""
        try:
            self._health = health_of(status_socket.ask(self._state_dir, "agent", seconds=STATUS_SECONDS))
        except StateError:
            if self._health.started and not self._stopping.is_set():
                self._health = replace(self._health, failing=("pipeline",))
        request = SyncRequest(self._health, policy.state(self._state_dir, self.settings), (), self._results)
        try:
            incidents = self._reports.next_batch() if self.settings.federation.report_incidents else ()
        except (Fl5gError, OSError) as error:
            failing = ("reports", *self._health.failing)[: sync.MAX_WORDS]
            return replace(request, health=replace(self._health, failing=failing)), str(error)
        return replace(request, incidents=incidents), None

    def _take(self, reply: SyncReply) -> bool:
        """Whether there is more to tell. One review is done at a time, since it can take seconds."""
        self._reports.acknowledge()
        if lost := self._store not in ("", reply.store):
            self._reports = Reports(self._state_dir, self.settings.federation.share)
        self._store = reply.store
        due = reply.reviews and not self._stopping.is_set()
        self._results = (self._carry_out(reply.reviews[0]),) if due else ()
        return bool(lost or self._results or self._reports.waiting)

    def _carry_out(self, review: Review) -> ReviewResult:
        """A review comes again if its result was lost, and is then found to be done."""
        if not self.settings.federation.accept_reviews:
            return ReviewResult(review.number, "the station takes no reviews from the coordinator")
        note = f"{review.operator}, at the console" + (f": {review.note}" if review.note else "")
        try:
            with labels.LABELS.reading(self._state_dir) as db:
                done = {(label.incident, label.action.value) for label in labels.active(db)}
            if (review.incident, review.action) in done:
                return ReviewResult(review.number)
            if review.action == "dismiss":
                label, _ = labelling.dismiss(self._state_dir, review.incident, note, time.time(), None)
            else:
                class_name = class_named(review.class_name, self._state_dir) if review.class_name else None
                label = labelling.confirm(self._state_dir, review.incident, class_name, note, time.time())
        except (Fl5gError, OSError) as error:
            log.warning("cannot %s incident %s for the console: %s", review.action, review.incident, error)
            if review.action == "dismiss" and isinstance(error, ConfigError):  # it quotes the allow rules
                return ReviewResult(
                    review.number, "the station's allow rules cannot be changed; its log says why"
                )
            return ReviewResult(review.number, without_addresses(str(error)))
        log.info("label %d: incident %s was %sed at the console", label.id, review.incident, review.action)
        return ReviewResult(review.number)
