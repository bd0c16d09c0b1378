"""The agent's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import HistogramMetricFamily, Metric

from fl5g_agent.status import (
    PARTS,
    SENSOR_DROPS,
    drops_of,
    outputs_of,
    problems,
    sensor_is_up,
    sensors,
    unparsed_warning,
)
from fl5g_shared.cli.display import Status
from fl5g_shared.service.metrics import counter, gauge


def metrics_of(status: Status) -> Iterator[Metric]:
    yield from _flows(status)
    yield from _alerts(status)
    yield from _learning(status)
    yield from _sensors(sensors(status))
    failing = {part: part in problems(status) for part in PARTS}
    yield gauge("fl5g_failing", "1 while a part reports an error, which `status` shows", failing, "part")


def _flows(status: Status) -> Iterator[Metric]:
    outcomes = {key: status[key] for key in ("classified", "rejected")}
    yield counter("fl5g_flows", "Flow records received", outcomes, "outcome")
    yield counter("fl5g_verdicts", "Flows classified", status["verdicts"], "class")
    yield counter("fl5g_flows_without_verdict", "Flows with too few columns for one", status["no_verdict"])
    dropped = {key: count for key, count in status["messages"].items() if key != "total"}
    yield counter("fl5g_messages", "Messages received", status["messages"]["total"])
    yield counter("fl5g_messages_dropped", "Messages refused, or lost on the way", dropped, "reason")
    yield counter(
        "fl5g_publish_dropped", "Records that a slow subscriber missed", status["publish_dropped"], "topic"
    )
    for kind, key in (gauge, "open"), (counter, "dropped"):
        values = {name: counts[key] for name, counts in status["connections"].items()}
        yield kind(f"fl5g_connections_{key}", f"ZeroMQ connections {key}", values, "socket")
    yield gauge("fl5g_backlog_messages", "Messages that were waiting behind the last one", status["backlog"])
    yield HistogramMetricFamily(
        "fl5g_latency_seconds",
        "From taking a batch off the socket to its verdicts",
        buckets=list(status["latency"]["up_to"].items()),
        sum_value=status["latency"]["sum"],
    )


def _alerts(status: Status) -> Iterator[Metric]:
    yield gauge("fl5g_incidents_open", "Incidents under way", status["incidents"]["open"])
    yield counter("fl5g_incidents", "Incidents opened", status["incidents"]["opened"])
    yield counter(
        "fl5g_matches_suppressed",
        "Rule matches that the host model suppressed",
        status["incidents"]["suppressed"],
    )
    for kind, key in (counter, "sent"), (counter, "dropped"), (gauge, "waiting"):
        values = {name: output[key] for name, output in outputs_of(status).items()}
        yield kind(f"fl5g_alerts_{key}", f"Alerts {key}", values, "output")


def _learning(status: Status) -> Iterator[Metric]:
    federation = status["federation"]
    yield gauge(
        "fl5g_buffer_flows", "Labelled flows from the stream in the buffer", status["buffer"]["flows"]
    )
    yield gauge("fl5g_model_version", "The model in use; 0 is the shipped one", status["model_version"])
    yield gauge("fl5g_model_age_seconds", "Since the model in use was installed", status["model"]["age"])
    yield counter("fl5g_model_swaps", "Models swapped in", status["swaps"])
    yield gauge("fl5g_drift", "Distance of benign traffic from the training data, 0 to 1", status["drift"])
    yield gauge("fl5g_training", "1 during a run of rounds", federation.get("training"))
    yield gauge("fl5g_coordinator_connected", "1 while the coordinator answers", federation.get("connected"))
    yield counter("fl5g_trainer_restarts", "Failures of the trainer", federation.get("restarts"))


def _sensors(origins: dict[str, Status]) -> Iterator[Metric]:
    up = {name: sensor_is_up(origin) for name, origin in origins.items()}
    yield gauge("fl5g_sensor_up", "1 while a sensor sends heartbeats and captures", up, "origin")
    blind = {name: bool(unparsed_warning(origin)) for name, origin in origins.items()}
    yield gauge("fl5g_sensor_mostly_unparsed", "1 while most packets cannot be parsed", blind, "origin")
    for what, keys in SENSOR_DROPS.items():
        drops = {name: sum(drops_of(origin, keys).values()) for name, origin in origins.items()}
        yield counter(
            f"fl5g_sensor_{what}_dropped", f"{what.title()} dropped before the agent", drops, "origin"
        )
