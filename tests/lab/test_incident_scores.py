"""`fl5g evaluate` on a manifest."""

import json

import numpy as np
import pytest

from fl5g_lab.incident_scores import score_flows
from fl5g_lab.manifest import Entry, is_manifest, network, read_manifest
from fl5g_replay.scenarios.traffic import Traffic, generate
from fl5g_shared.errors import InputError
from tests.agent.incidents.staging import ATTACKER, VICTIM, model
from tests.lab.test_train import run

CLEAN = f"file,role,kind,victim\na.csv,attack,flood,{VICTIM} 10.0.0.0/8\nb.csv,ordinary,,\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("\n", ";;\r"),
        CLEAN.replace(",", "\t").replace("file", '"File"').replace("flood", "Flood"),
        "\n" + CLEAN.replace(",", " , ").replace(VICTIM, f"::ffff:{VICTIM}") + ",,,\n\n",
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, text):
    (path := tmp_path / "m.csv").write_bytes(text.encode())
    victims = network(VICTIM), network("10.0.0.0/8")
    assert is_manifest(path)
    assert read_manifest(path) == [
        Entry("a.csv", tmp_path / "a.csv", "attack", "flood", victims),
        Entry("b.csv", tmp_path / "b.csv", "ordinary"),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("role", "part", "line 1: .* file and role"),
        ("kind", "file", "more than one column"),
        ("flood", "flod", "line 2: the kind"),
        (VICTIM, "server", "line 2: 'server'"),
        (" ", ",", "more cells"),
        ("ordinary", "", "line 3: it needs"),
        ("a.csv", '"a.csv', "line 3"),
    ],
)
def test_a_bad_manifest_is_refused_by_line(tmp_path, old, new, message):
    (path := tmp_path / "m.csv").write_text(CLEAN.replace(old, new))
    with pytest.raises(InputError, match=message):
        read_manifest(path)


@pytest.mark.parametrize(
    ("role", "kind", "victim", "expected"),
    [
        ("attack", "flood", VICTIM, (True, 0, 0)),
        ("attack", "flood", "192.0.2.1", (False, 1, 0)),
        ("faint", "scan", VICTIM, (False, 0, 1)),
        ("ordinary", "", VICTIM, (None, 1, 0)),
    ],
)
def test_an_incident_is_right_false_or_of_a_wrong_kind(tmp_path, role, kind, victim, expected):
    flood = generate(Traffic(ATTACKER, VICTIM, 6000, 20, dport=80, state="INT"), np.random.default_rng(0))
    results = score_flows(Entry("", tmp_path, role, kind, (network(victim),)), [flood], model())
    for name in ("rules", "both"):
        assert tuple(results[name][key] for key in ("found", "false", "wrong_kind")) == expected
    assert 0 < results["rules"]["seconds"] < 10 if expected[0] else results["rules"]["seconds"] is None


def test_the_command_scores_a_recorded_scan(tmp_path, data):
    scan, quiet = data / "flows/attacks/syn-scan.csv", data / "flows/benign/ssh.csv"
    (path := tmp_path / "m.csv").write_text(f"file,role,kind\n{scan},attack,scan\n{quiet},ordinary\nx,notes")
    result = json.loads(run("fl5g", "evaluate", "--manifest", path, "--json").stdout)
    assert result["skipped_roles"] == {"notes": 1}
    assert [(each["found"], each["false"]) for each in result["totals"].values()] == [(1, 0)] * 3
    assert "host model alone" in run("fl5g", "evaluate", path).stdout


@pytest.mark.parametrize("above", ["Captures of May\n\n", "sep=;\n"])
def test_a_title_may_stand_above_the_header(tmp_path, above):
    (path := tmp_path / "list.csv").write_text(f"{above}File;Role\na.pcap;ordinary\n")
    assert is_manifest(path)
    assert [(entry.file, entry.role) for entry in read_manifest(path)] == [("a.pcap", "ordinary")]
