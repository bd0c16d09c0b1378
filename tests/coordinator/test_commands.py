"""The commands that work on a state directory, whether or not a coordinator runs in it."""

import gzip
import hashlib
import io
import json
import socket
import tarfile

import pytest

from fl5g_coordinator import commands
from fl5g_coordinator.enrolment.roster import Roster
from fl5g_coordinator.learning.model_store import ModelStore
from fl5g_coordinator.link.listener import default_listen
from fl5g_shared.errors import Fl5gError
from fl5g_shared.federation.bundle import bundle
from fl5g_shared.federation.kit import Address, Kit
from fl5g_shared.learning.model import SHIPPED, load_live
from fl5g_shared.process import command
from tests.processes import run


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def operator(home, capsys):
    parser = command.parser_for("fl5g-coordinator", "", commands)

    def do(*words, state_dir=home):
        args = parser.parse_args([*map(str, words), "--state-dir", str(state_dir)])
        args.handler(args)
        return capsys.readouterr().out

    do("init", "--address", "127.0.0.1:8443")
    return do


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
    assert list(Roster(home).stations()) == ["b"]


def test_models_are_listed_pinned_rolled_back_and_exported(operator, tmp_path):
    operator("model", "reseed", SHIPPED)
    assert "Model 0 leads again, as version 2" in operator("model", "rollback")
    operator("model", "pin", "1")
    listed = json.loads(operator("model", "list", "--json"))
    assert (listed["leading"], listed["pinned"], listed["models"][-1]["origin"]) == (3, True, "rollback to 1")
    assert "leads, pinned" in operator("model", "list")
    operator("model", "export", "2", "--out", tmp_path / "two.onnx")
    assert load_live(tmp_path / "two.onnx").info.version == 2


def test_a_restore_keeps_the_stations_and_skips_every_version_used_since(operator, home, tmp_path):
    operator("enroll", "a", "--out", tmp_path / "a.kit")
    operator("backup", "--out", tmp_path / "backup")
    for _ in range(3):
        operator("model", "reseed", SHIPPED)
    with pytest.raises(Fl5gError, match="already holds"):
        operator("restore", tmp_path / "backup")
    (new := tmp_path / "new").mkdir()
    operator("restore", tmp_path / "backup", state_dir=new)
    assert ModelStore(new).checkpoint().head > ModelStore(home).checkpoint().issued == 3
    assert Roster(new).with_token(Kit.read(tmp_path / "a.kit").token) == "a"


def archive(name, format_number=1):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", pax_headers={"FL5G.format": str(format_number)}) as tar:
        tar.addfile(tarfile.TarInfo(name))
    return packed.getvalue()


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda good: good[:-4], "damaged"),
        (lambda good: good[:999] + bytes(9) + good[1008:], "damaged"),
        (lambda _: gzip.compress(b"text"), "damaged"),
        (lambda _: archive("../outside"), "it holds '../outside'"),
        (lambda _: archive("federation.json", 2), "newer release"),
    ],
)
def test_a_bad_backup_restores_nothing(operator, tmp_path, spoil, said):
    operator("backup", "--out", tmp_path / "backup")
    (tmp_path / "backup").write_bytes(spoil((tmp_path / "backup").read_bytes()))
    with pytest.raises(Fl5gError, match=said):
        operator("restore", tmp_path / "backup", state_dir=tmp_path / "new")
    assert not (tmp_path / "new").exists()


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
