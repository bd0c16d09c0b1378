"""Databases and stored flows of other versions than this release's."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from fl5g_agent.store import samples
from fl5g_agent.store.buffer import read_buffer
from fl5g_agent.store.labels import LABELS
from fl5g_agent.store.sampling import Sample
from fl5g_shared.database import Database
from fl5g_shared.errors import FormatError, StateError
from fl5g_shared.formats import Format
from tests.agent.store.traffic import counts, fill, flows


def step(statement):
    def migrate(db):
        db.execute(statement)
        return db

    return migrate


RENAME, DOUBLE = step("ALTER TABLE notes RENAME length TO size"), step("UPDATE notes SET size = 2 * size")


def version_1(folder):
    with Database("notes.db", "CREATE TABLE notes (length)").writing(folder) as db:
        db.execute("INSERT INTO notes VALUES (4)")


def dump(folder):
    with closing(sqlite3.connect(folder / "notes.db")) as db:
        return db.execute("PRAGMA user_version").fetchone(), list(db.iterdump())


@pytest.mark.parametrize("opening", [Database.reading, Database.writing])
def test_an_older_database_is_migrated_once(tmp_path, opening):
    version_1(tmp_path)
    for _ in range(2):
        with opening(Database("notes.db", "", Format([RENAME, DOUBLE])), tmp_path) as db:
            assert db.execute("SELECT size FROM notes").fetchall() == [(8,)]
    assert dump(tmp_path)[0] == (3,)


def test_a_migration_that_fails_halfway_changes_nothing(tmp_path):
    version_1(tmp_path)
    before = dump(tmp_path)
    failing = Database("notes.db", "", Format([RENAME, DOUBLE, step("DELETE FROM absent")]))
    with pytest.raises(StateError, match="no such table"), failing.writing(tmp_path):
        pass
    assert dump(tmp_path) == before


def test_a_label_that_is_not_understood_is_reported_and_its_file_stays(tmp_path):
    with LABELS.writing(tmp_path) as db:
        db.execute("""INSERT INTO labels (label) VALUES ('{"made_at": 1}')""")
    assert "cannot read" in fill(tmp_path, flows(1, "Benign")).status()["error"]
    assert not list(tmp_path.glob("*damaged*"))
    with LABELS.reading(tmp_path) as db:
        assert db.execute("SELECT count(*) FROM labels").fetchone() == (1,)


def test_stored_flows_of_a_newer_release_are_refused_and_stay(tmp_path, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(samples, "FORMAT", Format([*samples.FORMAT.migrations, lambda batch: batch]))
        fill(tmp_path, flows(90, "Benign"))
    with pytest.raises(FormatError, match="newer release"):
        read_buffer(tmp_path)
    overfull = fill(tmp_path, flows(90, "Benign", first=90), per_class=100)
    assert "newer release" in overfull.status()["error"]
    monkeypatch.setattr(samples, "FORMAT", Format([*samples.FORMAT.migrations, lambda batch: batch]))
    assert counts(tmp_path) == {"Benign": 90}


def test_stored_flows_of_an_older_release_are_migrated(monkeypatch):
    packed = samples.pack(Sample.of(flows(3, Dur=2), 0))
    in_milliseconds = Format(
        [*samples.FORMAT.migrations, lambda batch: batch.set_column(0, "Dur", batch["Dur"].to_numpy() * 1000)]
    )
    monkeypatch.setattr(samples, "FORMAT", in_milliseconds)
    assert samples.unpack(packed).flows["Dur"].tolist() == [2000] * 3


def test_stored_flows_come_back_whole_even_where_input_checks_would_refuse_them():
    odd = flows(
        2, SrcPkts=[0.5, -1], SrcAddr=["\u202e", "x" * 100], Proto=[1, 4], State=[12, 0], Cause=[0, 1]
    )
    back = samples.unpack(samples.pack(Sample.of(odd, 7))).flows
    np.testing.assert_array_equal(back.numbers, odd.numbers)
    assert (back.codes.tolist(), back.src, back.dst) == (odd.codes.tolist(), odd.src, odd.dst)
