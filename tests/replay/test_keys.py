"""CURVE from end to end. Whatever listens beyond loopback does so in a namespace that has no other link."""

import json
import subprocess

import pytest
import zmq

from fl5g_agent.transport import binding
from fl5g_shared import curve
from fl5g_shared.errors import ConfigError, StateError
from tests import records
from tests.private_network import ip, private_network
from tests.processes import agent, run, running, status, wait_for

ENDPOINT = "tcp://192.0.2.1:5555"


@pytest.mark.parametrize(
    ("endpoint", "local"),
    [
        *[(f"tcp://{host}:5555", True) for host in ("127.0.0.1", "127.8.8.8", "[::1]", "localhost", "lo")],
        *[(f"tcp://{host}:5555", False) for host in ("*", "0.0.0.0", "[::]", "eth0", "127.0.0.1.example")],
        ("tcp://127.0.0.1:0;192.0.2.1:5555", False),
        ("ipc:///run/flows.sock", True),
    ],
)
def test_only_local_endpoints_work_without_keys(tmp_path, endpoint, local):
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        assert curve.is_local(endpoint) == local
        if local:
            curve.secure_client(socket, endpoint, None)
            assert socket.mechanism == zmq.NULL
        else:
            with pytest.raises(ConfigError, match="fl5g-agent keys add"):
                curve.secure_client(socket, endpoint, None)
            with pytest.raises(ConfigError, match="fl5g-agent keys add"):
                binding.check(endpoint, tmp_path)


@pytest.mark.needs("ip")
def test_only_enrolled_keys_get_in(tmp_path):
    state, flows = tmp_path / "state", tmp_path / "flows.csv"
    flows.write_bytes(records.text(records.row()))
    keys = curve.keys_dir(state)

    def replay(*args):
        return run("fl5g-replay", flows, "--to", ENDPOINT, *args, check=False)

    with private_network():
        ip("address add 192.0.2.1/32 dev lo")
        assert (
            "CURVE"
            in run("fl5g-agent", "run", "--state-dir", state, "--listen", ENDPOINT, check=False).stderr
        )
        curve.enroll(keys, "old").write(tmp_path / "old.key")
        curve.enroll(tmp_path / "elsewhere", "stranger").write(tmp_path / "stranger.key")
        with agent(state, "--listen", ENDPOINT), zmq.Context() as context, context.socket(zmq.PUSH) as plain:
            plain.linger = 0
            plain.connect(ENDPOINT)
            plain.send(flows.read_bytes())

            run("fl5g-agent", "keys", "add", "new", "--out", tmp_path / "new.key", "--state-dir", state)
            run("fl5g-agent", "keys", "remove", "old", "--state-dir", state)
            refused = replay("--key", tmp_path / "old.key")
            assert refused.returncode == 1 and "not enrolled" in refused.stderr
            stranger = "--to", ENDPOINT, "--key", tmp_path / "stranger.key"
            with running("fl5g-replay", flows, *stranger, stderr=subprocess.PIPE) as waiting:
                assert any(b"handshake" in line for line in waiting.stderr)

            assert replay("--key", tmp_path / "new.key").returncode == 0
            seen = wait_for(lambda: (now := status(state))["received"] and now)
    assert seen["received"] == 1 and list(seen["origins"]) == ["replay:flows.csv"]


def test_key_files(tmp_path):
    def keys(*args):
        return run("fl5g-agent", "keys", *args, "--state-dir", tmp_path / "state", check=False)

    out = tmp_path / "a.key"
    assert keys("add", "a", "--out", out).returncode == 0
    kept = list(curve.keys_dir(tmp_path / "state").iterdir())
    assert {path.stat().st_mode & 0o777 for path in [out, *kept]} == {0o600}
    assert not any(curve.ClientKey.read(out).secret in path.read_text() for path in kept)

    assert "exists" in keys("add", "b", "--out", out).stderr
    assert "already has a key" in keys("add", "a", "--out", tmp_path / "b.key").stderr
    assert "is not a name" in keys("add", "../b", "--out", tmp_path / "b.key").stderr
    assert "cannot write" in keys("add", "b", "--out", tmp_path / "absent/b.key").stderr
    assert "no client is named" in keys("remove", "b").stderr
    assert keys("list").stdout.split()[::2] == ["a"]

    out.write_text(json.dumps(json.loads(out.read_text()) | {"format": 2}))
    with pytest.raises(StateError, match="newer release"):
        curve.ClientKey.read(out)
