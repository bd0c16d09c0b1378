"""An operator's labels, in a file of their own that the stream never writes to."""

import sqlite3
from enum import StrEnum

import msgspec
from msgspec.structs import replace

from fl5g_agent.store import shelves
from fl5g_agent.store.database import Damaged, Database
from fl5g_agent.store.sampling import Sample
from fl5g_agent.store.selection import Selection
from fl5g_agent.store.shelves import Shelf
from fl5g_shared.errors import FormatError
from fl5g_shared.vocabulary import CLASSES

OPERATOR = "operator"
FLOWS_PER_CLASS = 10_000  # shared evenly among the class's labels once they hold more

LABELS = Database(
    "labels.db",
    f"{shelves.SCHEMA}; CREATE TABLE IF NOT EXISTS labels (id INTEGER PRIMARY KEY AUTOINCREMENT, label BLOB)",
)


class Action(StrEnum):
    DISMISS = "dismiss"
    CONFIRM = "confirm"
    RANGE = "range"
    NORMAL = "normal"


class Label(msgspec.Struct, frozen=True, kw_only=True):
    id: int = 0
    made: float
    action: Action
    class_name: str = msgspec.field(name="class")
    selection: Selection
    matched: int = 0
    trains: bool = True
    incident: str | None = None
    allow_rule: str | None = None
    note: str = ""


def add(db: sqlite3.Connection, label: Label, sample: Sample) -> Label:
    """Store a label with the flows that it matched, and give it its number."""
    number = db.execute("INSERT INTO labels (label) VALUES (?)", (msgspec.json.encode(label),)).lastrowid
    assert number is not None
    if label.trains and sample:
        code = CLASSES.index(label.class_name)
        labelled = Sample(sample.flows.labelled(code), sample.arrived, sample.ticket)
        shelves.put(db, Shelf(code, OPERATOR, number, code), labelled, FLOWS_PER_CLASS, label.made)
    return replace(label, id=number)


def remove(db: sqlite3.Connection, label: Label) -> None:
    db.execute("DELETE FROM labels WHERE id = ?", (label.id,))
    shelves.remove(db, "slot = ?", label.id)


def standing(db: sqlite3.Connection) -> list[Label]:
    rows = db.execute("SELECT id, label FROM labels ORDER BY id")
    try:
        return [replace(msgspec.json.decode(label, type=Label), id=number) for number, label in rows]
    except msgspec.ValidationError as error:
        raise FormatError(f"{LABELS.name} holds a label that this release cannot read: {error}") from error
    except ValueError as error:
        raise Damaged(f"a label cannot be read: {error}") from error


def flows_of(db: sqlite3.Connection, label: Label) -> Sample:
    return Sample.concat([sample for _, sample in shelves.read(db, "slot = ?", label.id)])
