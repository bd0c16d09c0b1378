import shutil

import pytest

from fl5g_coordinator.training import model_store
from fl5g_coordinator.training.model_store import ModelStore, Optimiser
from fl5g_shared.errors import StateError
from fl5g_shared.federation import packing
from tests.learning import same_weights, shipped, untrained


@pytest.fixture
def store(tmp_path):
    store = ModelStore(tmp_path / "state")
    store.create(shipped().issued("test", 0))
    return store


def advance(store):
    model = store.add_candidate(store.global_model().with_weights(untrained().weights), "fedavg")
    store.accept(model.info.version, Optimiser())
    return model.info.version


def test_rollback_and_reseed_issue_new_versions_in_the_same_federation(store):
    assert [advance(store), store.rollback(0)] == [1, 2]
    assert same_weights(store.global_model(), shipped())
    assert store.reseed(untrained().issued("elsewhere", 77)) == 3
    assert (store.global_model().info.federation, store.global_model().info.version) == ("test", 3)


def test_a_restored_backup_reuses_no_version(store, tmp_path):
    advance(store)
    shutil.copytree(tmp_path / "state", tmp_path / "backup")
    a_day_later = ModelStore(tmp_path / "backup", clock=lambda: store.checkpoint().entries[-1].made + 86400)
    assert a_day_later.restored() > 86400
    assert same_weights(a_day_later.global_model(), store.global_model())


def test_the_store_is_bounded_and_keeps_the_first_and_the_leading_model(store, tmp_path, monkeypatch):
    monkeypatch.setattr(model_store, "KEPT_MODELS", 3)
    advance(store)
    (tmp_path / "state/models/.checkpoint.left-by-a-crash").touch()
    for _ in range(6):
        store.refuse(store.add_candidate(store.global_model(), "fedavg").info.version, revert=False)
    assert [entry.version for entry in store.checkpoint().entries] == [0, 1, 5, 6, 7]
    files = list((tmp_path / "state/models").iterdir())
    assert len(files) == 6 and all(file.stat().st_mode & 0o077 == 0 for file in files)
    with pytest.raises(StateError, match="no model version 2"):
        store.rollback(2)


def test_a_failed_write_leaves_the_checkpoint_as_it_was(store, monkeypatch):
    def disk_full(*_):
        raise OSError("no space left")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr("os.fsync", disk_full)
        advance(store)
    assert store.global_model().info.version == 0 and advance(store) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "malformed"), (packing.pack({}, model_store.FORMAT.version + 1), "upgrade fl5g")],
)
def test_a_damaged_or_newer_checkpoint_is_refused(store, tmp_path, content, message):
    (tmp_path / "state/models/checkpoint").write_bytes(content)
    with pytest.raises(StateError, match=message):
        store.global_model()


def test_a_federation_is_not_created_twice(store):
    with pytest.raises(StateError, match="already"):
        store.create(untrained())
