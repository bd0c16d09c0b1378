"""The manual agrees with the settings classes, and its links resolve."""

import re
import tomllib
from pathlib import Path
from typing import get_args
from urllib.parse import urlsplit

import msgspec
import pytest

from fl5g_agent.settings import AgentSettings
from fl5g_coordinator.settings import CoordinatorSettings
from fl5g_replay.sensor.settings import SensorSettings
from fl5g_shared.cli.config import Duration, Settings
from tests import detection_tables

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
ROLES = {"Agent": AgentSettings, "Sensor": SensorSettings, "Coordinator": CoordinatorSettings}


def documented_defaults(role):
    """Each key in the role's section of the reference, with the text of its Default cell."""
    section = (ROOT / "docs/configuration.md").read_text().split(f"\n## {role}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `([\w.]+)` \| (.+?) \| .+ \|$", section, re.MULTILINE)
    assert len(rows) == len(dict(rows)), "a key is listed twice"
    return dict(rows)


def fields_of(table, prefix=""):
    """Each dotted key under a settings class, with its field."""
    for field in msgspec.structs.fields(table):
        kind = (get_args(field.type) or [field.type])[0]
        if isinstance(kind, type) and issubclass(kind, Settings):
            yield from fields_of(kind, f"{prefix}{field.encode_name}.")
        else:
            yield prefix + field.encode_name, field


@pytest.mark.parametrize("role", ROLES)
def test_the_reference_lists_every_key_and_no_other(role):
    assert set(documented_defaults(role)) == set(dict(fields_of(ROLES[role])))


@pytest.mark.parametrize("role", ROLES)
def test_the_reference_gives_each_default(role):
    documented = documented_defaults(role)
    for key, field in fields_of(ROLES[role]):
        cell = documented[key]
        assert (cell == "required") == field.required, key
        if cell.startswith("`"):
            value = tomllib.loads(f"value = {cell.strip('`')}")["value"]
            value = {Duration: Duration.parse, Path: Path}.get(field.type, lambda same: same)(value)
            default = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
            assert value == default, key
        else:  # words may stand only for a default that is unset or worked out at the start
            assert field.default in (None, "", (), msgspec.NODEFAULT), key


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        parts = urlsplit(link)
        if not parts.scheme:
            target = page.parent / parts.path if parts.path else page
            assert target.exists(), link
            assert not parts.fragment or parts.fragment in anchors(target), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_files_that_are_named_exist(page):
    """The architecture page leaves out each package's own folder."""
    root = Path(__file__).parents[1]
    for top, rest in re.findall(r"`(shared|agent|coordinator|replay|lab|tests)/([\w/]+\.py)`", prose(page)):
        assert (root / top / rest).exists() or (root / top / f"fl5g_{top}" / rest).exists(), f"{top}/{rest}"


def test_the_tables_of_rules_and_counters_are_current():
    page = detection_tables.PAGE.read_text()
    assert "| `port-scan` |" in page
    assert page == detection_tables.current(), "run `python -m tests.detection_tables`"
