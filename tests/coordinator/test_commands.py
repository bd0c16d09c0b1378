"""The commands that work on a state directory, whether or not a coordinator runs in it."""

import hashlib
import json
import socket

import pytest

from fl5g_coordinator.enrolment import pki
from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_coordinator.gateway.server import default_listen
from fl5g_coordinator.training.model_store import ModelStore, Optimiser
from fl5g_shared.errors import Fl5gError
from fl5g_shared.federation.flower import bundle
from fl5g_shared.federation.kit import Kit
from fl5g_shared.model.model import DEFAULT_MODEL, load_live
from fl5g_shared.net import Address, free_port
from tests.processes import run


def test_everything_is_for_its_owner_only_and_the_coordinator_keeps_no_station_secret(
    operator, home, tmp_path
):
    operator("enroll", "a", "--out", tmp_path / "a.kit")
    operator("backup", "--out", tmp_path / "backup")
    for path in (home, *home.rglob("*"), tmp_path / "a.kit", tmp_path / "backup"):
        assert path.name == "lock" or path.stat().st_mode & 0o077 == 0, path
    kit, kept = Kit.read(tmp_path / "a.kit"), b"".join(path.read_bytes() for path in home.rglob("*.*"))
    assert kit.token.encode() not in kept and kit.key.splitlines()[-2].encode() not in kept
    assert "PRIVATE" not in kit.authority


@pytest.mark.parametrize(
    "address", ["8443", "host", "host:0", "host:70000", "https://host:1", "0.0.0.0:1", "::1:1"]
)
def test_an_address_that_cannot_be_dialled_is_refused(operator, tmp_path, address):
    with pytest.raises(Fl5gError, match="--address"):
        operator("init", "--address", address, state_dir=tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("dialled", "local"),
    [("127.0.0.1", "127.0.0.1"), ("localhost", "127.0.0.1"), ("::1", "::1"), ("192.0.2.1", "0.0.0.0")],
)
def test_a_loopback_federation_stays_on_loopback(dialled, local):
    assert default_listen(Address(dialled, 1)) == (local, 1)


def test_nothing_is_overwritten(operator, home, tmp_path):
    operator("enroll", "a", "--out", tmp_path / "a.kit")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for words, said in [
        (("init", "--address", "127.0.0.1:1"), "already holds a federation"),
        (("enroll", "a", "--out", tmp_path / "again.kit"), "already enrolled"),
        (("enroll", "b", "--out", tmp_path / "a.kit"), "exists"),
        (("enroll", "b", "--out", tmp_path / "missing/b.kit"), "cannot write"),
        (("enroll", "../b", "--out", tmp_path / "b.kit"), "not a name"),
        (("revoke", "b"), "enrolled: a"),
        (("model", "rollback"), "no earlier model"),
        (("model", "pin", "7"), "no model version 7"),
        (("model", "reseed", tmp_path / "a.kit"), "not an ONNX file"),
    ]:
        with pytest.raises(Fl5gError, match=said):
            operator(*words)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_damaged_enrolment_shuts_out_only_its_station(operator, home, tmp_path):
    for name in "ab":
        operator("enroll", name, "--out", tmp_path / name)
    (home / "stations/a.json").write_text("{")
    assert list(StationRegistry(home).stations()) == ["b"]


def test_models_are_listed_pinned_rolled_back_and_exported(operator, tmp_path):
    operator("model", "reseed", DEFAULT_MODEL)
    assert "Model 0 is the global model again, as version 2" in operator("model", "rollback")
    operator("model", "pin", "1")
    listed = json.loads(operator("model", "list", "--json"))
    assert (listed["leading"], listed["pinned"], listed["models"][-1]["origin"]) == (3, True, "rollback to 1")
    assert "global, pinned" in operator("model", "list")
    operator("model", "export", "2", "--out", tmp_path / "two.onnx")
    assert load_live(tmp_path / "two.onnx").info.version == 2


def advance(store, outcome="accepted"):
    version = store.add_candidate(store.global_model(), "fedavg").info.version
    store.accept(version, Optimiser()) if outcome == "accepted" else store.refuse(version, revert=True)


def test_a_second_rollback_does_not_bring_the_bad_model_back(operator):
    operator("model", "reseed", DEFAULT_MODEL)
    assert "Model 0 is the global model again" in operator("model", "rollback")
    with pytest.raises(Fl5gError, match="no earlier model"):
        operator("model", "rollback")


@pytest.mark.parametrize(
    "between",
    [
        lambda store: None,
        lambda store: store.restored(),
        lambda store: advance(store, "recalled"),
        lambda store: store.rollback(store.checkpoint().global_version),  # as a pin does
    ],
    ids=["nothing", "restore", "recall", "pin"],
)
def test_each_rollback_goes_further_back_whatever_issues_the_model_again(operator, home, between):
    store = ModelStore(home)
    for _ in range(3):
        advance(store)
    for version in 2, 1, 0:
        between(store)
        assert f"Model {version} is the global model again" in operator("model", "rollback")
    between(store)
    with pytest.raises(Fl5gError, match="no earlier model"):
        operator("model", "rollback")


def test_a_rollback_passes_over_a_model_that_was_rolled_back_before_later_training(operator, home):
    store = ModelStore(home)
    advance(store), advance(store)
    operator("model", "pin", "1")
    operator("model", "unpin")
    advance(store)
    assert "Model 3 is the global model again" in operator("model", "rollback")
    assert "Model 0 is the global model again" in operator("model", "rollback")


@pytest.mark.parametrize("keep", [0, 0.2, 0.5, 0.95])
@pytest.mark.parametrize("words", [["enroll", "a", "--out", "kit"], ["renew"], ["backup", "--out", "backup"]])
def test_a_damaged_authority_is_named(operator, home, tmp_path, monkeypatch, words, keep):
    monkeypatch.chdir(tmp_path)
    pem = (home / "trust/authority.pem").read_bytes()
    (home / "trust/authority.pem").write_bytes(pem[: int(keep * len(pem))])
    with pytest.raises(Fl5gError, match=r"trust/authority\.pem is damaged"):
        operator(*words)
    assert list(tmp_path.iterdir()) == [home]


def test_any_changed_letter_of_the_authority_is_refused_or_does_no_harm(operator, home):
    path = pki.authority_file(home)
    pem, refused = path.read_bytes(), 0
    for place in range(len(pem)):
        path.write_bytes(pem[:place] + (b"B" if pem[place] == ord("A") else b"A") + pem[place + 1 :])
        try:
            pki.renew(home)
        except Fl5gError:
            refused += 1
        else:
            assert pki.is_intact(pki.certificate_file(home).read_bytes(), pem)
    assert refused > 0.9 * len(pem)


def test_run_names_a_damaged_gateway_key_and_renew_mends_it(operator, tmp_path):
    other = tmp_path / "other"
    operator("init", "--address", f"127.0.0.1:{free_port()}", state_dir=other)
    (path := pki.certificate_file(other)).write_bytes(path.read_bytes()[50:])
    done = run("fl5g-coordinator", "run", "--state-dir", other, "--metrics", "", check=False)
    assert done.returncode == 1 and f"{path} is damaged; `fl5g-coordinator renew`" in done.stderr
    operator("renew", state_dir=other)
    pki.check_certificate(other)


def test_run_and_status_say_what_is_wrong(operator, tmp_path):
    def fails(*words):
        done = run("fl5g-coordinator", *words, "--state-dir", tmp_path / "other", check=False)
        assert done.returncode == 1 and "Traceback" not in done.stderr
        return done.stderr

    (tmp_path / "typo.toml").write_text("[learning]\nquorom = 2")
    assert "no coordinator is running" in fails("status", "--json")
    assert "fl5g-coordinator init" in fails("run")
    assert "quorom" in fails("run", "--config", tmp_path / "typo.toml")
    assert "not a duration" in fails("run", "--interval", "soon")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        operator("init", "--address", f"127.0.0.1:{busy.getsockname()[1]}", state_dir=tmp_path / "other")
        assert "cannot listen on 127.0.0.1" in fails("run")


def test_the_bundle_is_the_one_that_every_release_has_had():
    assert (
        hashlib.sha256(bundle()).hexdigest()
        == "382c295abb3edec9ef9123f598d855eadf9a129f65594692583228b466d8910f"
    )
