"""`backup`, `restore` and `admit`."""

import gzip
import io
import socket
import tarfile
from contextlib import closing

import pytest

from fl5g_coordinator import audit, backup
from fl5g_coordinator.console.tokens import TokenStore
from fl5g_coordinator.enrolment import pki
from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_coordinator.fleet.incidents import IncidentStore
from fl5g_coordinator.fleet.policy import PolicyStore
from fl5g_coordinator.schedule import ScheduleState
from fl5g_coordinator.training.history import RoundHistory
from fl5g_coordinator.training.model_store import ModelStore
from fl5g_shared.errors import Fl5gError
from fl5g_shared.federation.kit import Kit
from fl5g_shared.model.model import DEFAULT_MODEL
from fl5g_shared.net import socket_path

ESSENTIAL = ["federation.json", "trust/authority.pem", "models/checkpoint", "models/1.weights"]
OTHERS = ["trust/gateway.pem", "models/0.weights", "stations/a.json", "ledger.json", "policy/1.json"]


@pytest.fixture
def filled(operator, home, tmp_path):
    """A state directory with a file of each kind."""
    for name in "abc":
        operator("enroll", name, "--out", tmp_path / f"{name}.kit")
    operator("model", "reseed", DEFAULT_MODEL)
    PolicyStore(home).add_to_group("ann", "north", ["a"])
    RoundHistory().write(home / "ledger.json")
    ScheduleState().write(home / "schedule.json")


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def unchecked_backup(home, path):
    """In format 1, whose files were packed as they were found."""
    with tarfile.open(path, "w:gz", compresslevel=1, pax_headers={"FL5G.format": "1"}) as tar:
        for file in [*home.glob("*/*"), home / "federation.json", home / "ledger.json"]:
            member = tarfile.TarInfo(str(file.relative_to(home)))
            member.size = file.stat().st_size
            tar.addfile(member, io.BytesIO(file.read_bytes()))
    return path


def test_a_restore_keeps_the_stations_and_skips_every_version_used_since(operator, home, tmp_path):
    operator("enroll", "a", "--out", tmp_path / "a.kit")
    operator("backup", "--out", tmp_path / "backup")
    for _ in range(3):
        operator("model", "reseed", DEFAULT_MODEL)
    with pytest.raises(Fl5gError, match="already holds"):
        operator("restore", tmp_path / "backup")
    (new := tmp_path / "new").mkdir()
    operator("restore", tmp_path / "backup", "--admit-all", state_dir=new)
    assert ModelStore(new).checkpoint().global_version > ModelStore(home).checkpoint().last_version == 3
    assert StationRegistry(new).with_token(Kit.read(tmp_path / "a.kit").token) == "a"


def archive(name, format_number=1, **fields):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", pax_headers={"FL5G.format": str(format_number)}) as tar:
        member = tarfile.TarInfo(name)
        for field, value in fields.items():
            setattr(member, field, value)
        tar.fileobj.write(member.tobuf())
    return packed.getvalue()


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda good: good[:-4], "damaged"),
        (lambda good: good[:999] + bytes(9) + good[1008:], "damaged"),
        (lambda _: gzip.compress(b"text"), "damaged"),
        (lambda _: archive("../outside"), "it holds '../outside'"),
        (lambda _: archive("/outside"), "it holds '/outside'"),
        (lambda _: archive("a/" * 2000 + "b"), "it holds 'a/a"),
        (lambda _: archive("a" * 10**6), "header is too long"),
        (lambda _: archive("big", size=2**28 + 1), "unpacks to over 256 MB"),
        (lambda _: archive("link", type=tarfile.SYMTYPE), "it holds 'link'"),
        (lambda _: archive("holes", type=tarfile.GNUTYPE_SPARSE), "it holds 'holes'"),
        (lambda good: good + gzip.compress(bytes(10**6)), "goes on after its last file"),
        (lambda _: archive("federation.json", backup.FORMAT.version + 1), "newer release"),
    ],
)
def test_a_bad_backup_restores_nothing(operator, tmp_path, spoil, said):
    operator("backup", "--out", tmp_path / "backup")
    (tmp_path / "backup").write_bytes(spoil((tmp_path / "backup").read_bytes()))
    with pytest.raises(Fl5gError, match=said):
        operator("restore", tmp_path / "backup", state_dir=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_backup_of_too_many_files_is_neither_made_nor_read(operator, filled, tmp_path, monkeypatch):
    operator("backup", "--out", tmp_path / "backup")
    monkeypatch.setattr(backup, "MAX_FILES", 5)
    with pytest.raises(Fl5gError, match="unpacks to over"):
        operator("restore", tmp_path / "backup", state_dir=tmp_path / "new")
    with pytest.raises(Fl5gError, match="weights is the largest"):
        operator("backup", "--out", tmp_path / "second")


def test_every_file_comes_back_but_the_transient_ones(operator, filled, home, tmp_path):
    kept = ["schedule.json", "later/deeper/Größe", "x" * 200]
    transient = ["scratch/key", "models/.checkpoint.x1", ".ledger.json.x2"]
    for name in kept[1:] + transient:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(name)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(socket_path(home / "control.sock"))
    operator("backup", "--out", home / "earlier")
    operator("backup", "--out", tmp_path / "backup")
    operator("restore", tmp_path / "backup", state_dir=(new := tmp_path / "new"))
    assert [(new / name).read_bytes() for name in kept] == [(home / name).read_bytes() for name in kept]
    assert not any((new / name).exists() for name in [*transient, "control.sock", "earlier"])
    assert not any((new / "scratch").iterdir())
    assert all(path.name == "lock" or path.stat().st_mode & 0o077 == 0 for path in new.rglob("*"))


@pytest.mark.parametrize("name", [*ESSENTIAL, *OTHERS, "schedule.json", "audit.db"])
def test_a_damaged_file_is_named_and_no_backup_is_written(operator, filled, home, tmp_path, name):
    cut_in_half(home / name)
    with pytest.raises(Fl5gError, match=name):
        operator("backup", "--out", tmp_path / "backup")
    assert not (tmp_path / "backup").exists()


@pytest.mark.parametrize("name", ESSENTIAL)
def test_a_backup_with_a_damaged_key_or_model_leaves_room_for_a_good_one(
    operator, filled, home, tmp_path, name
):
    good, new = unchecked_backup(home, tmp_path / "good"), tmp_path / "new"
    cut_in_half(home / name)
    with pytest.raises(Fl5gError, match=f"nothing was restored: the backup's {name}"):
        operator("restore", unchecked_backup(home, tmp_path / "bad"), state_dir=new)
    assert [path.name for path in new.rglob("*") if path.is_file()] == ["lock"]
    assert "Restored" in operator("restore", good, state_dir=new)


@pytest.mark.parametrize("name", OTHERS)
def test_lesser_damage_in_a_backup_is_only_warned_of(operator, filled, home, tmp_path, caplog, name):
    cut_in_half(home / name)
    operator(
        "restore", unchecked_backup(home, tmp_path / "backup"), "--admit-all", state_dir=tmp_path / "new"
    )
    assert name.replace("trust/gateway.pem", "gateway's certificate") in caplog.text
    assert {"b", "c"} <= StationRegistry(tmp_path / "new").stations().keys()
    pki.check_certificate(tmp_path / "new")


def test_a_database_in_use_is_saved_as_of_its_last_commit_and_incidents_are_left_out(
    operator, filled, home, tmp_path
):
    IncidentStore(home)
    with closing(audit.AUDIT.connect(home)) as busy:
        busy.execute("INSERT INTO entries VALUES (NULL, 0, 'ann', 'only in the journal', '')")
        busy.execute("BEGIN IMMEDIATE")
        busy.execute("INSERT INTO entries VALUES (NULL, 0, 'ann', 'not committed', '')")
        assert b"only in the journal" not in (home / "audit.db").read_bytes()
        operator("backup", "--out", tmp_path / "backup")
        busy.execute("COMMIT")
        (new := tmp_path / "new").mkdir()
        (new / "audit.db-wal").write_bytes((home / "audit.db-wal").read_bytes())
    assert [name for name in backup.unpack(tmp_path / "backup") if ".db" in name] == ["audit.db"]
    operator("restore", tmp_path / "backup", state_dir=new)
    actions = [entry.action for entry in audit.latest(new, 99)]
    assert {"enroll", "only in the journal"} <= set(actions) and "not committed" not in actions
    assert PolicyStore(new).current() == PolicyStore(home).current()


def test_console_tokens_come_back_only_when_asked_for_and_sessions_never(operator, home, tmp_path):
    secret = operator("token", "add", "ann").strip()
    session = TokenStore(home).open_session(secret, "viewer", 0)
    operator("backup", "--out", tmp_path / "backup")
    assert "tokens ann" in operator("restore", tmp_path / "backup", "--admit-all", state_dir=tmp_path / "a")
    assert TokenStore(tmp_path / "a").with_secret(secret) is None
    operator("restore", tmp_path / "backup", "--keep-tokens", state_dir=tmp_path / "b")
    assert TokenStore(tmp_path / "b").with_secret(secret).name == "ann"
    assert TokenStore(home).with_session(session, 1) and not TokenStore(tmp_path / "b").with_session(
        session, 1
    )


def test_restored_stations_are_pending_until_admitted_or_revoked(operator, filled, tmp_path):
    def do(*words, state_dir=tmp_path / "new"):
        return operator(*words, state_dir=state_dir)

    operator("backup", "--out", tmp_path / "backup")
    with pytest.raises(Fl5gError, match="no station is named x; enrolled: a, b, c"):
        do("restore", tmp_path / "backup", "--admit", "a", "x")
    assert "Admitted: a.\nPending, and shut out until you decide: b, c." in do(
        "restore", tmp_path / "backup", "--admit", "a"
    )
    registry = StationRegistry(tmp_path / "new")
    for words, said in [
        (["admit"], "pending: b, c"),
        (["admit", "b", "x"], "no station is named x"),
        (["enroll", "b", "--out", tmp_path / "again.kit"], "admit b"),
    ]:
        with pytest.raises(Fl5gError, match=said):
            do(*words)
    assert list(registry.stations()) == ["a"]

    do("backup", "--out", tmp_path / "second")
    assert "decide: a, b, c." in do("restore", tmp_path / "second", state_dir=tmp_path / "third")
    do("revoke", "b")
    assert do("admit", "--all") == "Admitted: a, c.\n"
    assert [registry.with_token(Kit.read(tmp_path / f"{name}.kit").token) for name in "abc"] == [
        "a",
        None,
        "c",
    ]
