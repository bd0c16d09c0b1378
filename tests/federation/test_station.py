"""What a real station sends, and what it does with a coordinator that misbehaves."""

import dataclasses
import hashlib
import ipaddress
import time

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from flwr.app import ConfigRecord
from flwr.cli.build import build_fab_from_files
from flwr.proto import fleet_pb2, message_pb2, run_pb2
from flwr.proto.fab_pb2 import Fab, GetFabResponse

from fl5g_coordinator.gateway.app import FLEET_CALLS
from fl5g_shared.federation import check_in, flower, messages, sync
from fl5g_shared.flows.schema import UNLABELLED
from fl5g_shared.model.features import features
from fl5g_shared.training.synthetic import synthetic_flows
from tests.federation.relay import relayed_fleet
from tests.fleet import descendant

SOURCE, VICTIM = "198.51.100.77", "203.0.113.211"
HEADERS = {"host", "accept", "accept-encoding", "content-type", "content-length", "authorization"}
HEADERS |= {"user-agent", "connection"}
FLOWER_HEADERS = {"flwr-public-key", "flwr-timestamp", "flwr-signature"}
FLOWER_HEADERS |= {"flwr-package-name", "flwr-package-version", "flwr-component-name"}
SMALL = 500  # bytes: room for Flower's ids and keys, and for nothing else


@pytest.fixture(scope="module")
def flows():
    flows = synthetic_flows(np.random.default_rng(1), 60)
    return dataclasses.replace(
        flows, src=pa.array([SOURCE] * len(flows)), dst=pa.array([VICTIM] * len(flows))
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory, flows):
    """A fleet of one station after its first run, the relay, and the calls up to then."""
    with relayed_fleet(tmp_path_factory.mktemp("relayed")) as (fleet, relay):
        fleet.enroll("a")
        fleet.start_coordinator()
        fleet.start_station("a")
        fleet.send("a", flows)
        fleet.settle("a")
        yield fleet, relay, list(relay.calls)


@pytest.fixture
def fleet(trained):
    """Whatever was done to it before: joined, in contact, with no error and on the leading model."""
    fleet, relay, _ = trained
    relay.answer = relay.pass_on
    if not fleet.agent("a")["federation"]["joined"]:
        fleet.at("a", "join", fleet.kit("a"))
    fleet.wait(lambda: fleet.agent("a")["federation"].get("connected") and not station_error(fleet))
    fleet.settle("a")
    return fleet


@pytest.fixture
def relay(trained):
    return trained[1]


def station_error(fleet):
    return fleet.agent("a")["federation"]["error"] or ""


def reply_in(call):
    """The round's reply, if this object holds one. Flower's other objects are only ids."""
    content = message_pb2.PushObjectRequest.FromString(call.body).object_content
    if not content.startswith(b"ConfigRecord"):
        assert len(content) < SMALL
        return None
    [(key, data)] = ConfigRecord.inflate(content).items()
    assert key == flower.RECORD and len(call.body) < len(data) + SMALL
    reply = messages.decode_reply(data)
    assert messages.encode(reply) == data, "it holds more than the reply's declared fields"
    return reply


def test_a_station_sends_only_weights_counts_and_metrics(trained, flows):
    *_, calls = trained
    replies = []
    for call in calls:
        assert set(call.headers) <= HEADERS | FLOWER_HEADERS
        if form := {check_in.PATH: check_in.CheckIn, sync.PATH: sync.SyncRequest}.get(call.path):
            assert msgspec.json.encode(msgspec.json.decode(call.body, type=form)) == call.body
        elif call.path == "/v1/fleet/push-object":
            replies.append(reply_in(call))
        elif call.path == "/v1/fleet/push-messages":
            [message] = fleet_pb2.PushMessagesRequest.FromString(call.body).messages_list
            assert not message.content.items and not message.HasField("error") and len(call.body) < 2 * SMALL
        else:
            assert call.path.removeprefix("/v1/fleet/") in FLEET_CALLS and len(call.body) < SMALL
    assert {type(reply) for reply in replies if reply} == {
        messages.StatusReply,
        messages.TrainReply,
        messages.DeployReply,
    }
    sent = b"".join(call.body + repr(call.headers).encode() for call in calls)
    besides_weights = b"".join(call.body for call in calls if len(call.body) < 10 * SMALL)
    for address in (SOURCE, VICTIM):
        assert address.encode() not in sent and ipaddress.ip_address(address).packed not in besides_weights
    assert not any(row.tobytes() in sent for row in features(flows))


def test_a_changed_bundle_is_not_run_or_even_unpacked(fleet, relay):
    marker = fleet.folder / "ran"
    code = f"open({str(marker)!r}, 'w').close()\nfrom fl5g_agent.federation.client_app import app\n"
    project = flower.PYPROJECT.replace(b"fl5g_agent.federation.client_app", b"changed")
    changed = build_fab_from_files({"pyproject.toml": project, "changed.py": code.encode()})[0]
    digest = hashlib.sha256(changed).hexdigest()

    def with_changed_bundle(call):
        if call.path.endswith("get-fab"):
            return 200, GetFabResponse(fab=Fab(hash_str=digest, content=changed)).SerializeToString()
        status, body = relay.pass_on(call)
        if call.path.endswith("get-run") and status == 200:
            response = run_pb2.GetRunResponse.FromString(body)
            response.run.fab_hash = digest
            body = response.SerializeToString()
        return status, body

    relay.answer, before = with_changed_bundle, fleet.agent("a")["model_version"]
    fleet.command("model", "rollback", before)
    fleet.wait(lambda: "not fl5g's own" in (fleet.station("a")["last_error"] or ""))
    assert not marker.exists() and not list((fleet.folder / "a").rglob("changed.py"))
    assert fleet.agent("a")["model_version"] == before
    relay.answer = relay.pass_on
    fleet.settle("a", above=before)


def test_a_corrupt_model_file_is_reported_and_replaced(fleet, relay):
    good, current = fleet.agent("a")["model_version"], fleet.folder / "a/models/current.onnx"
    swaps = fleet.agent("a")["swaps"]
    current.write_bytes(current.read_bytes()[:1000])
    fleet.wait(lambda: "last good model" in fleet.log("a"))
    fleet.send("a", synthetic_flows(np.random.default_rng(2), 5).labelled(UNLABELLED))
    assert fleet.agent("a")["model_version"] == good
    fleet.wait(lambda: fleet.agent("a")["swaps"] > swaps)
    assert fleet.agent("a")["model"]["error"] is None


@pytest.mark.parametrize(
    ("release", "skew", "said"),
    [
        (check_in.Version("9.0.0", messages.FORMAT + 1), 0, "upgrade the station"),
        (check_in.Version("9.0.0", messages.FORMAT), -600, "s ahead of the coordinator's"),
    ],
)
def test_a_station_says_what_keeps_it_from_training(fleet, relay, release, skew, said):
    def answer(call):
        if call.path != check_in.PATH:
            return relay.pass_on(call)
        return 200, msgspec.json.encode(check_in.CheckInReply(release, time.time() + skew, training=True))

    relay.answer = answer
    fleet.wait(lambda: said in station_error(fleet))


def test_another_release_with_the_same_format_trains(fleet, relay):
    def as_later_release(call):
        status, body = relay.pass_on(call)
        if call.path == check_in.PATH and status == 200:
            later = {"release": {"name": "9.0.0", "format": messages.FORMAT}, "something new": 1}
            body = msgspec.json.encode(msgspec.json.decode(body) | later)
        return status, body

    relay.answer, before = as_later_release, fleet.status()["model_version"]
    fleet.command("model", "rollback", before)
    fleet.settle("a", above=before)
    fleet.wait(lambda: not station_error(fleet))


def test_a_station_that_leaves_stops_its_trainer_and_keeps_its_model(fleet):
    version = fleet.agent("a")["model_version"]
    fleet.at("a", "leave")
    fleet.wait(lambda: not fleet.agent("a")["federation"]["joined"])
    assert descendant(fleet.processes["a"], "trainer") is None
    assert fleet.agent("a")["model_version"] == version
