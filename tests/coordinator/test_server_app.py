"""The ways in which Flower can fail to bring one station's reply, none of which may cost another's."""

import threading

import pytest
from flwr.app import Error, Message, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.task_identity import TaskIdentity

from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_coordinator.link import server_app
from fl5g_coordinator.link.notices import GatewayNotices, ServerAppNotices
from fl5g_coordinator.link.server_app import GridTransport
from fl5g_shared.federation.flower import content_of, payload
from fl5g_shared.federation.messages import Failure


class ScriptedGrid:
    def __init__(self, behaviours):
        self.behaviours = dict(enumerate(behaviours, 10))
        self.nodes = {node: NodeInfo(node_id=node, public_key=b"%d" % node) for node in self.behaviours}
        self.sent = {}

    def get_nodes(self):
        return list(self.nodes.values())

    def push_messages(self, messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = message.object_id
            self.sent[message.object_id] = message
        return list(self.sent)

    def pull_messages(self, message_ids):
        message = self.sent[message_ids[0]]
        return self.behaviours[message.metadata.dst_node_id](self, message)


def echoes(_, message):
    return [Message(content_of(payload(message)), reply_to=message)]


def is_silent(*_):
    return []


def is_half_uploaded(*_):
    threading.Event().wait()


def is_malformed(_, message):
    return [Message(RecordDict(), reply_to=message)]


def fails(_, message):
    return [Message(Error(2, "it raised"), reply_to=message)]


def restarts(grid, message):
    grid.nodes[message.metadata.dst_node_id].last_activated_at = "later"
    return []


@pytest.fixture
def registry(tmp_path, monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    (tmp_path / "stations").mkdir()
    registry = StationRegistry(tmp_path)
    registry.add("bad", "10", "")
    registry.add("good", "11", "")
    return registry


@pytest.fixture
def gateway():
    return GatewayNotices()


def transport(grid, registry, gateway, deadline):
    return GridTransport(grid, registry, ServerAppNotices(gateway.environment()), deadline)


@pytest.mark.parametrize(
    ("behaviour", "deadline", "reason"),
    [
        (is_silent, 2, "missed the deadline"),
        (is_half_uploaded, 2, "missed the deadline"),
        (is_malformed, 600, "cannot be read"),
        (fails, 600, "it raised"),
        (restarts, 600, "lost its connection"),
    ],
)
def test_one_station_s_failure_is_its_own(registry, gateway, behaviour, deadline, reason):
    grid = ScriptedGrid([behaviour, echoes])
    replies = transport(grid, registry, gateway, deadline).ask({"bad": b"another", "good": b"request"})
    assert replies["good"] == b"request" and reason in replies["bad"].reason
    assert {message.metadata.ttl for message in grid.sent.values()} == {deadline}


def test_a_node_without_an_enrolled_key_is_sent_nothing(registry, gateway):
    registry.remove("bad")
    grid = ScriptedGrid([echoes, echoes, echoes])
    exchange = transport(grid, registry, gateway, 600)
    assert exchange.stations() == ["good"]
    assert exchange.ask({"bad": b"another", "good": b"request"}) == {
        "bad": Failure("it lost its connection"),
        "good": b"request",
    }
    assert len(grid.sent) == 1


def test_each_reply_of_a_large_fleet_is_pulled_once_when_the_gateway_gives_notice(
    registry, gateway, monkeypatch
):
    monkeypatch.setattr(server_app, "POLL_PERIOD", 600)
    names, pulled = ["bad", "good", *(f"station{node}" for node in range(12, 110))], []
    for node, name in enumerate(names[2:], 12):
        registry.add(name, str(node), name)
    for name in names:
        gateway.replied(name)
    grid = ScriptedGrid([lambda grid, message: pulled.append(message) or echoes(grid, message)] * len(names))
    requests = {name: name.encode() for name in names}
    assert transport(grid, registry, gateway, 600).ask(requests) == requests
    assert len(pulled) == len(names)
