"""`enroll --many` and `join --name`, through the gateway's own server and route."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import msgspec
import pytest

from fl5g_agent import commands as agent_commands
from fl5g_agent.federation import client, joining
from fl5g_coordinator import audit, commands
from fl5g_coordinator.coordinator import Coordinator
from fl5g_coordinator.enrolment import pki
from fl5g_coordinator.enrolment.bulk_kits import BulkKits, Refused
from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_coordinator.gateway.app import Gateway
from fl5g_coordinator.gateway.server import HttpsServer
from fl5g_coordinator.settings import CoordinatorSettings
from fl5g_shared.cli import command
from fl5g_shared.errors import Fl5gError
from fl5g_shared.federation import join, keys
from fl5g_shared.federation.kit import BulkKit
from fl5g_shared.net import free_port


class Site:
    def __init__(self, folder, capsys):
        self.folder, self.home, self.port, self._capsys = folder, folder / "home", free_port(), capsys
        self.do("init", "--address", f"127.0.0.1:{self.port}")

    def do(self, *words, package=commands, state_dir=None):
        words = [*map(str, words), "--state-dir", str(state_dir or self.home)]
        args = command.parser_for("", "", package).parse_args(words)
        args.handler(args)
        return self._capsys.readouterr().out

    def kit(self, places, *words):
        path = self.folder / f"{time.time_ns()}.kit"
        self.do("enroll", "--many", places, "--out", path, *words)
        return path

    def join(self, kit, name, host=None):
        state_dir = self.folder / (host or name)
        return self.do("join", kit, "--name", name, package=agent_commands, state_dir=state_dir)

    def refusal(self, kit, name, host=None):
        with pytest.raises(Fl5gError) as caught:
            self.join(kit, name, host)
        return str(caught.value)

    def gateway(self):
        app = Gateway(Coordinator(self.home, CoordinatorSettings(), self.folder)).app()
        listener = socket.create_server(("127.0.0.1", self.port))
        return HttpsServer(app, listener, pki.certificate_file(self.home))

    def listed(self):
        return json.loads(self.do("kit", "list", "--json"))

    def stations(self):
        return list(StationRegistry(self.home).stations())


@pytest.fixture
def idle(tmp_path, capsys):
    return Site(tmp_path, capsys)


@pytest.fixture
def site(idle):
    with idle.gateway():
        yield idle


def test_each_station_makes_its_own_key_and_the_coordinator_keeps_no_secret(site):
    kit = site.kit(2)
    assert "as a." in site.join(kit, "a")
    site.do("join", kit, package=agent_commands, state_dir=site.folder / "b")
    a, b = (client.joined(site.folder / name) for name in "ab")
    assert b.name == socket.gethostname() and a.key != b.key and a.token != b.token
    assert client.contact(a) and StationRegistry(site.home).with_key(keys.public_key(a.key)) == "a"
    kept = b"".join(path.read_bytes() for path in site.home.rglob("*.*"))
    for secret in (BulkKit.read(kit).secret, a.token, a.key.splitlines()[-2]):
        assert secret.encode() not in kept
    assert [path.name for path in (site.folder / "a/federation").iterdir()] == ["kit.json"]
    assert BulkKit.read(kit).secret not in client.kit_file(site.folder / "a").read_text()
    assert all(path.stat().st_mode & 0o077 == 0 for path in (kit, *site.home.glob("kits/*")))
    assert "2 of 2" in site.do("kit", "list")
    site.do("revoke", "a")
    assert [entry.action for entry in audit.latest(site.home, 4)] == ["revoke", "join", "join", "enroll"]


def test_no_more_than_n_join_at_once_nor_after_a_revocation_and_a_restart(idle):
    bulk = BulkKit.read(kit := idle.kit(10))

    def attempt(number):
        with suppress(joining.JoinRefused):
            joining.request_enrolment(bulk, own := joining.own_kit(bulk, f"s{number % 20}"))
            return own

    with idle.gateway(), ThreadPoolExecutor(40) as pool:
        admitted = [own for own in pool.map(attempt, range(40)) if own]
        assert sorted(own.name for own in admitted) == idle.stations() and len(admitted) == 10
        assert all(client.contact(own) for own in admitted)
    idle.do("revoke", admitted[0].name)
    with idle.gateway():
        assert "used up" in idle.refusal(kit, "late")


def test_each_refusal_names_its_cause_and_uses_no_place(site):
    kit, expired, revoked = site.kit(5), site.kit(5, "--expires", "1ms"), site.kit(5)
    site.do("kit", "revoke", site.listed()[2]["id"])
    site.do("enroll", "North", "--out", single := site.folder / "north.kit")
    msgspec.structs.replace(BulkKit.read(kit), secret="0").write(unknown := site.folder / "unknown.kit")
    for path, name, said in [
        (expired, "a", "has expired"),
        (revoked, "a", "has been revoked"),
        (unknown, "a", "is unknown"),
        (kit, "north", "the name North is taken"),
        (kit, "../a", "is not a name"),
        (kit, "", "is not a name"),
        (single, "a", "for the station North alone"),
    ]:
        assert said in site.refusal(path, name, "host")
    assert not any((site.folder / "host/federation").iterdir())
    assert [(one["state"], one["used"]) for one in site.listed()] == [
        ("open", 0),
        ("expired", 0),
        ("revoked", 0),
    ]
    assert "as North" in site.join(single, "North")


def test_a_join_whose_reply_was_lost_is_repeated_in_the_same_place(idle, monkeypatch):
    kit, send = idle.kit(1), joining.request_enrolment

    def lose_reply(*args):
        send(*args)
        raise client.ContactError("lost")

    assert "cannot reach the coordinator" in idle.refusal(kit, "a")
    with idle.gateway():
        with monkeypatch.context() as patch:
            patch.setattr(joining, "request_enrolment", lose_reply)
            assert idle.refusal(kit, "a") == "lost"
        assert client.joined(idle.folder / "a") is None and idle.stations() == ["a"]
        assert "Joined" in idle.join(kit, "a")
        assert "already joined" in idle.join(kit, "a")
        assert client.contact(client.joined(idle.folder / "a")) and idle.listed()[0]["used"] == 1


def test_a_join_that_was_cut_short_at_the_coordinator_keeps_its_place(site, monkeypatch):
    def fail(*_):
        raise OSError("no room")

    kit = site.kit(1)
    with monkeypatch.context() as patch:
        patch.setattr(StationRegistry, "write", fail)
        assert "503" in site.refusal(kit, "a")
    assert "used up" in site.refusal(kit, "b")
    assert "Joined" in site.join(kit, "a") and site.stations() == ["a"]


def test_a_revoked_station_needs_a_new_kit_and_a_failed_join_changes_no_membership(site):
    kit, expired = site.kit(5), site.kit(1, "--expires", "1ms")
    site.join(kit, "a")
    before = client.joined(site.folder / "a")
    assert "already joined" in site.refusal(kit, "b", host="a")
    assert f"kit revoke {site.listed()[0]['id']}" in site.do("revoke", "a")
    assert "revoked" in site.refusal(kit, "a") and "expired" in site.refusal(expired, "a")
    with pytest.raises(joining.JoinRefused, match="a has been revoked"):
        joining.request_enrolment(BulkKit.read(kit), before)
    assert client.joined(site.folder / "a") == before and site.stations() == []
    assert "in place of its earlier kit" in site.join(site.kit(1), "a")
    assert client.joined(site.folder / "a").key != before.key


def test_a_kit_is_revoked_with_its_own_stations_only(site):
    kit = site.kit(5)
    for name in "abc":
        site.join(kit, name)
    site.do("revoke", "c")
    site.do("enroll", "c", "--out", site.folder / "c.kit")
    [listed] = site.listed()
    assert (listed["used"], listed["stations"], listed["revoked_stations"]) == (3, ["a", "b"], ["c"])
    site.do("kit", "revoke", listed["id"])
    assert site.stations() == ["a", "b", "c"]
    assert "Shut out: a, b." in site.do("kit", "revoke", listed["id"], "--stations")
    assert site.stations() == ["c"]


def test_a_request_with_a_bad_or_borrowed_key_is_refused(site):
    bulk = BulkKit.read(kit := site.kit(5))
    site.join(kit, "a")
    a, fresh = client.joined(site.folder / "a"), keys.public_key(keys.new_private_key())
    good = {"name": "b", "public_key": fresh, "token_digest": "0" * 64}
    with httpx.Client(verify=client._tls_context(a), trust_env=False) as web:
        for change, secret, status in [
            ({}, "", 401),
            ({}, a.token, 401),
            ({"name": "../b"}, bulk.secret, 400),
            ({"public_key": "text"}, bulk.secret, 400),
            ({"public_key": keys.public_key(a.key) + "\n"}, bulk.secret, 400),
            ({"public_key": "x" * join.MAX_BYTES}, bulk.secret, 413),
            ({"public_key": keys.public_key(a.key)}, bulk.secret, 403),
            ({"token_digest": join.digest(a.token)}, bulk.secret, 403),
            ({"name": "a", "public_key": keys.public_key(a.key)}, bulk.secret, 403),
        ]:
            headers = {"Authorization": f"Bearer {secret}"} if secret else {}
            reply = web.post(f"https://{a.address}{join.PATH}", json=good | change, headers=headers)
            assert reply.status_code == status, change
    assert site.listed()[0]["used"] == 1 and client.contact(a)


def test_a_restored_kit_admits_nobody_new(idle):
    bulk = BulkKit.read(idle.kit(2))
    a, b = (join.JoinRequest(name, name, name) for name in "ab")
    BulkKits(idle.home, StationRegistry(idle.home)).join(bulk.secret, a, time.time())
    idle.do("backup", "--out", idle.folder / "backup")
    said = idle.do("restore", idle.folder / "backup", "--admit-all", state_dir=(new := idle.folder / "new"))
    assert join.kit_id(bulk.secret) in said
    kits = BulkKits(new, StationRegistry(new))
    assert kits.join(bulk.secret, a, time.time()) is False
    with pytest.raises(Refused, match="restored from a backup"):
        kits.join(bulk.secret, b, time.time())


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--many 0", "from 1 to 5,000"),
        ("--many 5001", "from 1 to 5,000"),
        ("--many 2 --expires soon", "not a duration"),
        ("--many 2 --expires 7", "needs a unit"),
        ("--many 2 --expires 0d", "over 0"),
        ("--many 2 --expires 999w", "at most 366 days"),
        ("a --expires 7d", "goes with --many"),
    ],
)
def test_bad_terms_make_no_kit(idle, words, said):
    with pytest.raises(Fl5gError, match=said):
        idle.do("enroll", *words.split(), "--out", idle.folder / "kit")
    assert not (idle.folder / "kit").exists() and idle.listed() == []
