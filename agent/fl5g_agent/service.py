"""The running agent: its parts put together, its loop, and its signals."""

import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import zmq

from fl5g_agent.federation.supervisor import TrainerSupervisor
from fl5g_agent.incidents import allow
from fl5g_agent.incidents.stage import IncidentStage
from fl5g_agent.metrics import metrics_of
from fl5g_agent.models import ModelLoader
from fl5g_agent.outputs.dispatch import Outputs, spooled_log
from fl5g_agent.pipeline import Aftercare, ClassifiedBatch, LatencyStats
from fl5g_agent.settings import AgentSettings
from fl5g_agent.store.buffer import TrainingBuffer
from fl5g_agent.store.history import History
from fl5g_agent.transport.messages import MessageDecoder
from fl5g_agent.transport.origins import GapCounter, Origins
from fl5g_agent.transport.sockets import FlowListener, Publisher
from fl5g_shared import wire
from fl5g_shared.cli.display import Status
from fl5g_shared.errors import Fl5gError
from fl5g_shared.files import WatchedFile
from fl5g_shared.service import metrics, runtime, state, status_socket
from fl5g_shared.service.systemd import Notifier

MODEL_POLL_SECONDS = 0.1
CHORE_SECONDS = 0.25
SWITCH_SECONDS = 0.0003  # how long a background thread may keep the stream from the interpreter
RELOADABLE = ("host", "outputs")

log = logging.getLogger(__name__)


def serve(state_dir: Path, read_settings: Callable[[], AgentSettings]) -> None:
    """Run until SIGTERM or Ctrl-C. SIGHUP reads the settings again."""
    os.umask(0o077)
    sys.setswitchinterval(SWITCH_SECONDS)
    runtime.prefill_numpy_cache()
    with spooled_log():
        with ExitStack() as parts:
            Service(state_dir, read_settings, parts).run()
        log.info("stopped")


class Service:
    def __init__(self, state_dir: Path, read_settings: Callable[[], AgentSettings], parts: ExitStack) -> None:
        self._signals: set[int] = set()
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
            signal.signal(number, lambda caught, _: self._signals.add(caught))
        self._state_dir, self._read_settings = state_dir, read_settings
        self._settings = settings = read_settings()
        self._notifier = Notifier()
        self._started = time.time()
        self._errors: dict[str, str | None] = {"config": None, "allow": None}
        self._allow_file = WatchedFile(state_dir / allow.FILE_NAME)

        parts.enter_context(state.hold(state_dir))
        active = ModelLoader(state_dir, settings.model)
        self._inlet = FlowListener(settings.listen or wire.flows_endpoint(state_dir), state_dir)
        parts.callback(self._inlet.listener.close)
        self._publisher = Publisher(settings.publish or wire.publish_endpoint(state_dir), state_dir)
        parts.callback(self._publisher.close)
        self._outputs = parts.enter_context(Outputs(state_dir, settings.outputs))
        self._stage = IncidentStage(settings.incidents)
        buffer = parts.enter_context(TrainingBuffer(state_dir, settings.buffer))
        history = parts.enter_context(History(state_dir, settings.history))
        self._aftercare = Aftercare(self._stage, buffer, history, settings.host, self._emit)
        origins = Origins(state_dir)
        origins.save()
        parts.callback(origins.save)
        intake = MessageDecoder(parts.enter_context(GapCounter(state_dir / "senders")), origins)
        self._stream = Stream(self._inlet, intake, active, self._publisher, self._aftercare)
        self._federation = parts.enter_context(
            TrainerSupervisor(state_dir, settings.federation, settings.model)
        )
        self._metrics = parts.enter_context(
            metrics.serve(settings.metrics, lambda: metrics_of(status_socket.ask(state_dir, "agent")))
        )
        self._control = parts.enter_context(status_socket.listening(state_dir))
        _repeat(active.refresh, MODEL_POLL_SECONDS, "swap", parts)
        _repeat(lambda: origins.sync(time.monotonic()), CHORE_SECONDS, "sensors", parts)
        log.info("model %d is listening on %s", active.model.info.version, self._inlet.listener.endpoint)

    def run(self) -> None:
        self._aftercare.close_left_open(time.time())
        gc.freeze()  # a full collection need not walk all that was imported
        self._notifier.ready()
        poller = zmq.Poller()
        senders, subscribers = self._inlet.listener.fileno(), self._publisher.listener.fileno()
        poller.register(senders, zmq.POLLIN)
        poller.register(subscribers, zmq.POLLIN)
        poller.register(self._control.fileno(), zmq.POLLIN)
        chores_due = 0.0
        while not self._signals - {signal.SIGHUP}:
            if time.monotonic() >= chores_due:
                self._do_chores()
                chores_due = time.monotonic() + CHORE_SECONDS
            wait = min(self._aftercare.work(time.time()), CHORE_SECONDS)
            ready = dict(poller.poll(1 + int(1000 * wait)))
            if ready.pop(subscribers, None):
                self._publisher.serve()
            elif not ready:
                self._stream.note_lull()
            asked = ready.pop(self._control.fileno(), None)
            if ready:
                self._stream.classify_arrivals()
            if asked:
                status_socket.answer(self._control, self._status)
        self._notifier.stopping()
        self._stream.finish()
        log.info(
            "%(received)d records received, %(classified)d classified, %(rejected)d rejected", self._status()
        )

    def _emit(self, line: bytes) -> None:
        self._publisher.alert(line)
        self._outputs.send(line)

    def _do_chores(self) -> None:
        self._notifier.feed()
        self._inlet.check(time.monotonic())
        self._publisher.listener.check(time.monotonic())
        if signal.SIGHUP in self._signals:
            self._signals.discard(signal.SIGHUP)
            self._notifier.reloading()
            self._attempt("config", self._reload)
            self._notifier.ready()
        if self._allow_file.changed():
            self._attempt("allow", lambda: self._stage.allow(allow.load_rules(self._state_dir)))

    def _reload(self) -> None:
        old, new = self._settings, self._read_settings()
        self._outputs.replace(new.outputs)
        self._aftercare.host = new.host
        self._settings = msgspec.structs.replace(old, **{key: getattr(new, key) for key in RELOADABLE})
        if waiting := [
            key for key in new.__struct_fields__ if getattr(new, key) != getattr(self._settings, key)
        ]:
            log.warning("reloaded, but changes to %s take a restart", ", ".join(waiting))
        else:
            log.info("reloaded")

    def _attempt(self, what: str, change: Callable[[], None]) -> None:
        try:
            change()
            self._errors[what] = None
        except (Fl5gError, OSError) as error:
            self._errors[what] = f"{error}; what was in force stays"
            log.error("%s", self._errors[what])

    def _status(self) -> Status:
        return {
            **self._stream.status(),
            "outputs": self._outputs.status(),
            "federation": self._federation.status(),
            **{name: {"error": error} for name, error in self._errors.items()},
            "metrics": self._metrics,
            "pid": os.getpid(),
            "started": self._started,
        }


def _repeat(work: Callable[[], None], seconds: float, name: str, parts: ExitStack) -> None:
    stopping = threading.Event()

    def loop() -> None:
        while not stopping.wait(seconds):
            work()

    thread = threading.Thread(target=loop, name=name)
    thread.start()
    parts.callback(thread.join)
    parts.callback(stopping.set)


# MERGED fl5g_agent.stream.stream:
# The stream: messages in, verdicts out, and the rest when there is a moment.


class Stream:
    def __init__(
        self,
        inlet: FlowListener,
        intake: MessageDecoder,
        active: ModelLoader,
        publisher: Publisher,
        aftercare: Aftercare,
    ) -> None:
        self._inlet, self._intake, self._active = inlet, intake, active
        self._publisher, self._aftercare = publisher, aftercare
        self._classified = 0
        self._backlog = 0
        self._latency = LatencyStats()

    def classify_arrivals(self) -> None:
        began = time.perf_counter()
        if not (messages := self._inlet.receive()):
            return
        model = self._active.model
        for origin, flows in self._intake.take(messages, time.time()):
            verdicts = model.classify(flows)
            self._publisher.verdicts(verdicts, self._classified, origin, model.info.version)
            self._classified += len(flows)
            self._aftercare.gather(ClassifiedBatch(flows, verdicts, origin, model.info), time.time())
        self._backlog = len(messages) - 1
        self._latency.add(time.perf_counter() - began)

    def note_lull(self) -> None:
        self._backlog = 0
        self._aftercare.take_all_steps()

    def finish(self) -> None:
        """Classify what senders have already handed over, then close every incident."""

        def take() -> None:
            self.classify_arrivals()
            self._aftercare.work(time.time())

        self._inlet.drain(take)
        self._aftercare.finish(time.time())

    def status(self) -> dict[str, Any]:
        self._aftercare.catch_up(time.time())
        return {
            "classified": self._classified,
            **self._intake.status(),
            **self._active.status(),
            **self._aftercare.status(),
            "backlog": self._backlog,
            "latency": self._latency.status(),
            "listen": self._inlet.listener.endpoint,
            "publish": self._publisher.listener.endpoint,
            "publish_dropped": dict(self._publisher.dropped),
            "connections": {
                name: {"open": len(listener.connections), "dropped": listener.dropped}
                for name, listener in (
                    ("listen", self._inlet.listener),
                    ("publish", self._publisher.listener),
                )
            },
        }
