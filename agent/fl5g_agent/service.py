"""The running agent: the pipeline between its sockets, stores and outputs, on one thread."""

import gc
import ipaddress
import logging
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from prometheus_client import Histogram

from fl5g_agent.detection import explain
from fl5g_agent.detection.rules import RuleSet
from fl5g_agent.federation.policy import PolicyLoader
from fl5g_agent.federation.supervisor import TrainerSupervisor
from fl5g_agent.federation.syncer import Syncer
from fl5g_agent.incidents import allow
from fl5g_agent.metrics import metrics_of
from fl5g_agent.models import ModelLoader
from fl5g_agent.outputs.dispatch import Outputs, queued_log
from fl5g_agent.pipeline import Pipeline, Stores
from fl5g_agent.response.runner import Responder
from fl5g_agent.settings import AgentSettings
from fl5g_agent.store.buffer import TrainingBuffer
from fl5g_agent.store.history import History
from fl5g_agent.store.windows import ProgressWatch
from fl5g_agent.transport.messages import MessageDecoder
from fl5g_agent.transport.origins import GapCounter, Origins
from fl5g_agent.transport.sockets import FlowListener, Publisher
from fl5g_shared import wire
from fl5g_shared.cli.display import Status
from fl5g_shared.errors import Fl5gError
from fl5g_shared.files import WatchedFile
from fl5g_shared.model.model import Model
from fl5g_shared.rules.allow import Rule
from fl5g_shared.service import metrics, runtime, state, status_socket
from fl5g_shared.service.systemd import Signals

MODEL_POLL_SECONDS = 0.1
CHECK_SECONDS = 0.25
LABELS_SECONDS = 1
SWITCH_SECONDS = 0.0003  # how long a background thread may keep the main one from the interpreter
LATENCY_BUCKETS = (0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.5, 2.0)
RELOADABLE = ("host", "outputs")

log = logging.getLogger(__name__)


def serve(state_dir: Path, read_settings: Callable[[], AgentSettings]) -> None:
    """Run until SIGTERM or Ctrl-C. SIGHUP reads the settings again."""
    os.umask(0o077)
    sys.setswitchinterval(SWITCH_SECONDS)
    runtime.prefill_numpy_cache()
    with queued_log():
        with ExitStack() as parts:
            Service(state_dir, read_settings, parts).run()
        log.info("stopped")


class Service:
    def __init__(self, state_dir: Path, read_settings: Callable[[], AgentSettings], parts: ExitStack) -> None:
        self._signals = Signals(lambda: self._apply("config", self._reload))
        self._state_dir, self._read_settings = state_dir, read_settings
        self._settings = settings = read_settings()
        self._started = time.time()
        self._errors: dict[str, str | None] = {"config": None, "allow": None, "rules": None}
        self._rules_file = _watched(settings.incidents.rules)
        if self._rules_file:
            self._rules_file.changed()  # the engine is about to read it
        self._allow_file = WatchedFile(state_dir / allow.FILE_NAME)
        self._own_allow: tuple[Rule, ...] = ()
        self._fleet_allow: tuple[Rule, ...] = ()
        self._loaded: tuple[tuple[Rule, ...], Status] = (), {}
        self._policy_status: Status = {}
        self._labels = ProgressWatch(state_dir)
        self._backlog = 0
        self._latency = Histogram("latency", "", buckets=LATENCY_BUCKETS, registry=None)

        enter = parts.enter_context
        enter(state.hold(state_dir))
        self._policy = PolicyLoader(state_dir, settings.federation.accept_policy)
        self._loader = ModelLoader(state_dir, settings.model)
        self._input = FlowListener(settings.listen or wire.flows_endpoint(state_dir), state_dir)
        parts.callback(self._input.listener.close)
        self._publisher = Publisher(settings.publish or wire.publish_endpoint(state_dir), state_dir)
        parts.callback(self._publisher.close)
        self._outputs = enter(Outputs(state_dir, settings.outputs))
        self._responder = settings.response and enter(
            Responder(state_dir, settings.response, settings.history)
        )
        self._syncer = enter(Syncer(state_dir, settings))  # before the stores, so that it stops after them
        self._stores = Stores(
            enter(TrainingBuffer(state_dir, settings.buffer)), enter(History(state_dir, settings.history))
        )
        self._pipeline = Pipeline(
            settings, self._loader.model, self._publisher.verdicts, self._send_alert, self._stores
        )
        self._check_rules()
        explain.prepare(self._pipeline.engine)
        origins = Origins(state_dir)
        origins.save()
        parts.callback(origins.save)
        self._decoder = MessageDecoder(enter(GapCounter(state_dir / "senders")), origins)
        self._decoder.on_sessions = self._pipeline.follow
        self._trainer = enter(TrainerSupervisor(state_dir, settings.federation, settings.model))
        self._metrics = enter(
            metrics.serve(settings.metrics, lambda: metrics_of(status_socket.ask(state_dir, "agent")))
        )
        self._control = enter(status_socket.listening(state_dir))
        _repeat(lambda: self._loader.reload(self._swap), MODEL_POLL_SECONDS, "model loader", parts)
        _repeat(self._check_rules, CHECK_SECONDS, "rules loader", parts)
        if settings.subscribers.file:
            _repeat(self._pipeline.subscribers.reread, CHECK_SECONDS, "subscribers", parts)
        _repeat(lambda: origins.sync(time.monotonic()), CHECK_SECONDS, "sensors", parts)
        _repeat(
            lambda: self._labels.check(self._loader.model.host.parameters), LABELS_SECONDS, "labels", parts
        )
        log.info(
            "model %d is listening on %s", self._loader.model.info.version, self._input.listener.endpoint
        )

    def run(self) -> None:
        self._pipeline.close_interrupted(time.time())
        gc.freeze()  # a full collection need not walk all that was imported
        handlers: dict[int, Callable[[], None]] = {
            self._publisher.listener.fileno(): self._publisher.serve,
            self._input.listener.fileno(): self._receive,
            self._control.fileno(): lambda: status_socket.answer(self._control, self._status, self._reply),
        }
        poller, check_due = select.poll(), 0.0
        for descriptor in handlers:
            poller.register(descriptor, select.POLLIN)
        self._signals.notifier.ready()
        self._syncer.wake()
        while self._signals.keep_running():
            if time.monotonic() >= check_due:
                self._check()
                check_due = time.monotonic() + CHECK_SECONDS
            ready = poller.poll(1000 * min(self._pipeline.tick(time.time()), CHECK_SECONDS))
            for descriptor, _ in ready:
                handlers[descriptor]()
            if not ready:
                self._backlog = 0
        self._input.drain(self._receive)
        self._pipeline.close(time.time())
        log.info(
            "%(received)d records received, %(classified)d classified, %(rejected)d rejected", self._status()
        )

    def _receive(self) -> None:
        began = time.perf_counter()
        if messages := self._input.receive():
            for origin, flows, early in self._decoder.decode(messages, time.time()):
                process = self._pipeline.process_early if early else self._pipeline.process
                process(flows, origin, time.time())
            self._backlog = len(messages) - 1
            self._latency.observe(time.perf_counter() - began)

    def _send_alert(self, line: bytes) -> None:
        self._publisher.alert(line)
        self._outputs.send(line)
        self._syncer.wake()
        if self._responder:
            self._responder.send(line)

    def _swap(self, model: Model) -> None:
        self._pipeline.model = model

    def _check(self) -> None:
        """Time out connections, and take up changed allow rules."""
        self._input.check(time.monotonic())
        self._publisher.listener.check(time.monotonic())
        if own_changed := self._allow_file.changed():
            self._apply("allow", self._read_allow)
        before, (self._fleet_allow, self._policy_status) = self._fleet_allow, self._loaded
        if own_changed or (self._fleet_allow is not before and self._fleet_allow != before):
            self._pipeline.engine.allow([*self._own_allow, *self._fleet_allow])

    def _read_allow(self) -> None:
        self._own_allow = allow.load_rules(self._state_dir)

    def _check_rules(self) -> None:
        """Build changed detection rules on this thread, and swap them in by one assignment."""
        settings = self._settings.incidents

        def load() -> None:
            self._pipeline.engine.rules = RuleSet(settings, central=self._policy.central.layers)
            log.info("detection rules reloaded")

        if moved := settings.rules != (self._rules_file.path if self._rules_file else None):
            self._rules_file = _watched(settings.rules)
        central_changed = self._policy.reload()
        if (self._rules_file and self._rules_file.changed()) or moved or central_changed:
            self._apply("rules", load)
        self._loaded = self._policy.central.allow, self._policy.status()  # for the main thread to take up

    def _reload(self) -> None:
        old, new = self._settings, self._read_settings()
        self._outputs.replace(new.outputs)
        self._pipeline.host = new.host
        incidents = msgspec.structs.replace(old.incidents, rules=new.incidents.rules)
        self._settings = msgspec.structs.replace(
            old, incidents=incidents, **{key: getattr(new, key) for key in RELOADABLE}
        )
        self._syncer.settings = self._settings
        if waiting := [
            key for key in new.__struct_fields__ if getattr(new, key) != getattr(self._settings, key)
        ]:
            log.warning("reloaded, but changes to %s take a restart", ", ".join(waiting))
        else:
            log.info("reloaded")

    def _apply(self, what: str, change: Callable[[], None]) -> None:
        try:
            change()
            self._errors[what] = None
        except (Fl5gError, OSError) as error:
            self._errors[what] = f"{error}; the previous version stays in use"
            log.error("%s", self._errors[what])

    def _reply(self, question: str) -> Status:
        """To `explain ADDRESS`, `incident ID` (as of now), `flows` (of open incidents) or `suppressed`."""
        (topic, _, subject), engine, now = question.partition(" "), self._pipeline.engine, time.time()
        self._pipeline.flush(now)
        incidents = {each.id: each for each in engine.tracker.open.values()}
        if topic == "suppressed":
            return {"suppressed": list(engine.decisions.listed.values())}
        if topic == "flows":
            return {key: int(each.records(engine.tables)[0]["totals"][0]) for key, each in incidents.items()}
        if topic == "incident" and subject in incidents:
            return self._pipeline.to_eve(engine.tracker.current(incidents[subject], now))
        host = None
        with suppress(ValueError):
            host = ipaddress.ip_address(subject)
        return explain.explain(engine, host) if topic == "explain" and host else {}

    def _status(self) -> Status:
        listeners = {"listen": self._input.listener, "publish": self._publisher.listener}
        subscribers = self._pipeline.subscribers
        [latency] = self._latency.collect()
        return {
            **self._decoder.status(),
            **self._pipeline.status(),
            **self._loader.status(),
            **{name: listener.endpoint for name, listener in listeners.items()},
            "connections": {
                name: {"open": len(one.connections), "dropped": one.dropped}
                for name, one in listeners.items()
            },
            "publish_dropped": self._publisher.dropped,
            "backlog": self._backlog,
            "latency": {
                "up_to": {one.labels["le"]: int(one.value) for one in latency.samples if one.labels},
                "sum": next(one.value for one in latency.samples if one.name == "latency_sum"),
            },
            "buffer": self._stores.buffer.status(),
            "history": self._stores.history.status(),
            "subscribers": {"sessions": len(subscribers.sessions), "error": subscribers.error},
            "labels": self._labels.status,
            "outputs": self._outputs.status(),
            "response": self._responder.status() if self._responder else {},
            "federation": self._trainer.status(),
            "policy": self._policy_status,
            "sync": self._syncer.status(),
            **{name: {"error": error} for name, error in self._errors.items()},
            "metrics": self._metrics,
            "pid": os.getpid(),
            "started": self._started,
        }


def _watched(path: Path | None) -> WatchedFile | None:
    return WatchedFile(path) if path else None


def _repeat(work: Callable[[], None], seconds: float, name: str, parts: ExitStack) -> None:
    stopping = threading.Event()

    def loop() -> None:
        while not stopping.wait(seconds):
            work()

    thread = threading.Thread(target=loop, name=name)
    thread.start()
    parts.callback(thread.join)
    parts.callback(stopping.set)
