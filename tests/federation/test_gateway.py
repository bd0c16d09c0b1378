"""A real coordinator's port, on a socket passed as systemd passes it."""

import base64
import datetime
import json
import socket
import sys
import urllib.request

import httpx
import msgspec
import psutil
import pytest
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.proto import control_pb2, fleet_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message

from fl5g_agent.federation import client
from fl5g_coordinator.enrolment import pki
from fl5g_coordinator.gateway.app import MAX_BODY_BYTES
from fl5g_shared.federation import check_in, messages
from fl5g_shared.federation.kit import Kit
from fl5g_shared.files import write_atomically
from tests.federation.relay import request
from tests.fleet import Fleet, descendant

AS_SYSTEMD = """
import os, sys
gateway, metrics, *command = sys.argv[1:]
for target, copy in enumerate([os.dup2(int(gateway), 200), os.dup2(int(metrics), 201)], 3):
    os.dup2(copy, target)
os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS="2", LISTEN_FDNAMES="fl5g.socket:metrics")
os.execvp(command[0], command)
"""
SPELLINGS = [
    *("/v1/control/list-runs", "/v1/control/start-run", "/v1/runtime/acquire-task", "/health", "/docs", "/"),
    *("/openapi.json", "/v1/fleet/register-node", "/v1/fleet/unregister-node", "/v1/fleet/", "/v1/fleet"),
    *("/v1/fleet/../control/list-runs", "/v1/fleet/%2e%2e/control/list-runs", "//v1/control/list-runs"),
    *(
        "/v1/fleet/..%2fcontrol%2flist-runs",
        "/v1/fleet/%252e%252e/control/list-runs",
        "/V1/Control/list-runs",
    ),
    *("/v1/fleet/get-run/../../control/list-runs", "/v1/fleet/get-run;/../../control/list-runs"),
    *("/v1/fleet/..\\control\\list-runs", "/v1/control/list-runs?/v1/fleet/get-run", "/v1/fleet/get-run/"),
    *("/v1/control/list-runs#/v1/fleet/get-run", "/v1/fleet/get-run%00/../../control/list-runs"),
]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    with (
        socket.create_server(("127.0.0.1", 0)) as gateway,
        socket.create_server(("127.0.0.1", 0)) as metrics,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
    ):
        passed = [gateway.fileno(), metrics.fileno()]
        launcher = [sys.executable, "-c", AS_SYSTEMD, *map(str, passed)]
        with Fleet(
            folder, address=f"127.0.0.1:{gateway.getsockname()[1]}", within=lambda _: launcher
        ) as fleet:
            expiring = pki.issue(pki.authority_file(fleet.home).read_bytes(), "127.0.0.1", days=-0.5)
            write_atomically(pki.certificate_file(fleet.home), expiring)
            systemd.bind(str(folder / "notify"))
            systemd.settimeout(60)
            fleet.systemd, fleet.metrics_port = systemd, metrics.getsockname()[1]
            fleet.start_coordinator(pass_fds=passed, env={"NOTIFY_SOCKET": str(folder / "notify")})
            first = enrolled(fleet, "first")
            fleet.wait(lambda: activate(fleet, key_of(first))[0] == 200)
            yield fleet


def enrolled(fleet, name):
    fleet.command("enroll", name, "--out", fleet.kit(name))
    return Kit.read(fleet.kit(name))


def key_of(kit):
    return load_ssh_private_key(kit.key.encode(), None)


def new_key():
    return load_ssh_private_key(pki.new_station_key()[0].encode(), None)


def signed(key, named=None):
    now = datetime.datetime.now(datetime.UTC).isoformat()
    return [
        ("content-type", "application/protobuf"),
        ("flwr-public-key", base64.b64encode(public_key_to_bytes((named or key).public_key()))),
        ("flwr-timestamp", now),
        ("flwr-signature", base64.b64encode(sign_message(key, now.encode()))),
    ]


def activate(fleet, key, named=None):
    public_key = public_key_to_bytes((named or key).public_key())
    body = fleet_pb2.ActivateNodeRequest(public_key=public_key, heartbeat_interval=30).SerializeToString()
    status, reply = request(fleet, "/v1/fleet/activate-node", body, signed(key, named))
    return status, fleet_pb2.ActivateNodeResponse.FromString(reply).node_id if status == 200 else None


def pull(fleet, key, node):
    body = fleet_pb2.PullMessagesRequest(node=Node(node_id=node)).SerializeToString()
    return request(fleet, "/v1/fleet/pull-messages", body, signed(key))[0]


def superlink(fleet):
    process = descendant(fleet.processes["coordinator"], "flower-superlink")
    [address] = [one.laddr for one in process.net_connections() if one.status == psutil.CONN_LISTEN]
    return process, address


def test_no_spelling_reaches_the_control_or_runtime_api(fleet):
    _, (host, port) = superlink(fleet)
    control = ControlHttpClient(f"https://{host}:{port}", verify=False)
    assert host == "127.0.0.1" and control.ListNodes(control_pb2.ListNodesRequest()).nodes_info  # it is there
    key = key_of(Kit.read(fleet.kit("first")))
    for path in [*SPELLINGS, f"https://{host}:{port}/v1/control/list-runs"]:
        for method in ("POST", "GET"):
            assert request(fleet, path, b"", signed(key), method) == (404, b"Not Found"), path


def test_the_runtime_api_hands_no_task_to_a_local_user(fleet):
    _, (host, port) = superlink(fleet)
    url, headers = f"https://{host}:{port}/v1/runtime/acquire-task", {"content-type": "application/protobuf"}
    assert httpx.post(url, headers=headers, verify=False, trust_env=False).status_code == 401


def test_only_the_holder_of_an_enrolled_key_is_let_in(fleet):
    key = key_of(enrolled(fleet, "holder"))
    _, node = activate(fleet, key)
    assert activate(fleet, new_key()) == (401, None)
    assert activate(fleet, new_key(), named=key) == (401, None)
    assert pull(fleet, key_of(Kit.read(fleet.kit("first"))), node) == 401
    assert request(fleet, "/v1/fleet/pull-messages")[0] == 401
    assert pull(fleet, key, node) == 200, "the failed attempts cost the holder its node"


def test_a_killed_supernode_can_come_back_at_once(fleet):
    key = key_of(enrolled(fleet, "killed"))
    (_, old), (status, new) = activate(fleet, key), activate(fleet, key)
    assert (status, new, pull(fleet, key, new)) == (200, old, 200)


def test_revoking_takes_effect_by_the_next_request(fleet):
    kit = enrolled(fleet, "revoked")
    _, node = activate(fleet, key_of(kit))
    assert pull(fleet, key_of(kit), node) == 200 and client.contact(kit).clock_problem == ""
    fleet.command("revoke", "revoked")
    assert (pull(fleet, key_of(kit), node), activate(fleet, key_of(kit))[0]) == (401, 401)
    with pytest.raises(client.ContactError, match="revoked"):
        client.contact(kit)


def test_oversized_and_malformed_bodies_are_refused(fleet):
    kit = Kit.read(fleet.kit("first"))
    token = [("authorization", f"Bearer {kit.token}")]
    assert request(fleet, "/v1/fleet/push-object", bytes(MAX_BODY_BYTES + 1), signed(key_of(kit)))[0] == 413
    assert request(fleet, "/v1/fleet/push-object", b"\xff" * 9, signed(key_of(kit)))[0] == 400
    assert request(fleet, check_in.PATH, bytes(check_in.MAX_BYTES + 1), token)[0] == 413
    assert request(fleet, check_in.PATH, b'{"release": "\xff"}', token)[0] == 400


def test_another_message_format_is_named_in_status_and_starts_no_run(fleet):
    kit = enrolled(fleet, "future")
    pull(fleet, key_of(kit), activate(fleet, key_of(kit))[1])
    release = check_in.Version("9.0\x1b[2J", messages.FORMAT + 1)
    client.contact(kit, check_in.CheckIn(release, {"Benign": 5}, "1"))
    assert "upgrade the coordinator" in fleet.station("future")["last_error"]
    table = fleet.command("status").stdout
    assert "upgrade" in table and "\x1b" not in table + fleet.log("coordinator")
    assert json.loads(fleet.command("status", "--json").stdout)["training"] is False


def test_certificates_are_renewed_without_a_new_kit(fleet):
    kit = Kit.read(fleet.kit("first"))
    first = client.contact(kit).certificate_expires  # the coordinator began with an expired one
    fleet.command("renew")
    fleet.wait(lambda: client.contact(kit).certificate_expires > first)
    assert fleet.status()["certificate_expires"] == client.contact(kit).certificate_expires


def test_a_station_trusts_no_other_authority(fleet):
    other = pki.without_key(pki.new_authority("other")).decode()
    with pytest.raises(client.ContactError, match=r"certificate .* is refused"):
        client.contact(msgspec.structs.replace(Kit.read(fleet.kit("first")), authority=other))


def test_systemd_is_told_and_children_are_not(fleet):
    assert fleet.systemd.recv(100) == b"READY=1"
    assert not {"NOTIFY_SOCKET", "LISTEN_FDS"} & superlink(fleet)[0].environ().keys()


def test_metrics_are_served_on_the_passed_socket(fleet):
    with urllib.request.urlopen(f"http://127.0.0.1:{fleet.metrics_port}/metrics") as response:
        text = response.read().decode()
    assert "fl5g_coordinator_rounds_total 0.0" in text and 'fl5g_station_online{station="first"} 0.0' in text


def test_a_killed_superlink_is_replaced_and_stations_are_told_to_retry(fleet):
    key = key_of(Kit.read(fleet.kit("first")))
    superlink(fleet)[0].kill()
    assert activate(fleet, key)[0] == 503
    fleet.wait(lambda: activate(fleet, key)[0] == 200)
    assert "flower-superlink ended" in fleet.status()["last_error"]
