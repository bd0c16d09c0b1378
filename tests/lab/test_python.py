"""`import fl5g`. Training and comparing are run in test_examples.py."""

import gzip
import io
import json
import sys
import threading
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import fl5g
from fl5g_agent.pipeline import Pipeline
from fl5g_replay.scenarios.ra_csv import write_csv
from fl5g_replay.scenarios.station import station_stream
from fl5g_shared.flows import memory
from tests.processes import run, wait_for
from tests.writers import argus, eve, nfdump, zeek

WRITERS = argus.WRITERS | zeek.WRITERS | eve.WRITERS | nfdump.WRITERS


@pytest.fixture(scope="module")
def flows():
    return station_stream(np.random.default_rng(0), 4000)


@pytest.fixture(scope="module")
def file(flows, tmp_path_factory):
    path = tmp_path_factory.mktemp("python") / "flows.csv"
    with path.open("wb") as opened:
        write_csv(flows, opened, labels=True)
    return path


@pytest.fixture
def frame(file):
    return pd.read_csv(file, low_memory=False)


def comparable(alerts):
    """Without what is new in each run, and the input's name."""
    alerts = json.loads(json.dumps(alerts))
    for alert in alerts:
        del (
            alert["timestamp"],
            alert["alert"]["metadata"]["incident_id"],
            alert["alert"]["metadata"]["origin"],
        )
    return alerts


def same(one, other):
    columns = ["class", "confidence"]
    verdicts_agree = one.verdict_table.select(columns).equals(other.verdict_table.select(columns))
    return verdicts_agree and comparable(one.alerts) == comparable(other.alerts)


def as_pandas_reads(path):
    with path.open("rb") as file:
        head = file.read(4000)
    if head.startswith(b"{"):
        return pd.read_json(path, lines=True, precise_float=True)
    if head.startswith(b"#separator"):
        return pd.read_csv(path, sep="\t", skiprows=6, low_memory=False)
    line = head.splitlines()[0].decode("utf-8-sig")
    options = {"sep": max(",;\t", key=line.count), "header": None if line[0].isdigit() else 0}
    return pd.read_csv(path, low_memory=False, **options)


def test_a_path_gives_what_the_command_gives_each_time(file, tmp_path, capfd):
    result = fl5g.detect(file)
    assert capfd.readouterr() == ("", "") and same(result, fl5g.detect(str(file)))
    printed = run("fl5g-agent", "detect", file, "--verdicts", tmp_path / "verdicts.csv").stdout
    assert comparable(result.alerts) == comparable([json.loads(line) for line in printed.splitlines()]) != []
    assert list(result.verdicts["class"]) == list(pd.read_csv(tmp_path / "verdicts.csv")["class"])
    assert fl5g.evaluate(file) == json.loads(run("fl5g", "evaluate", file, "--json").stdout)


@pytest.mark.parametrize("form", WRITERS)
def test_each_format_gives_the_same_as_a_frame_and_after_read(flows, tmp_path, form):
    WRITERS[form](flows, path := tmp_path / "flows")
    result = fl5g.detect(path)
    assert result.alerts and same(result, fl5g.detect(fl5g.read(path).to_pandas()))
    assert same(result, fl5g.detect(as_pandas_reads(path)))


def test_real_exports_give_the_same_as_frames(data, tmp_path):
    for packed in sorted((data / "recorded/flows").glob("*.gz")):
        if "nfdump" not in packed.name:
            (path := tmp_path / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
            assert same(fl5g.detect(packed), fl5g.detect(as_pandas_reads(path))), packed.name


def test_a_frame_as_people_have_them_is_read_in_pieces_and_left_unchanged(file, frame, monkeypatch):
    monkeypatch.setattr(memory, "BATCH_ROWS", 700)
    ports = pd.Series(fl5g.read(file)["Dport"].to_numpy())
    frame["Dport"] = pd.Series([hex(int(port)) if port % 2 == 1 else port for port in ports], dtype=object)
    frame["StartTime"] = pd.to_datetime((frame["StartTime"] * 1e6).round(), unit="us", utc=True)
    frame["Dur"] = pd.to_timedelta((frame["Dur"] * 1e6).round(), unit="us")
    frame = frame.astype({"Proto": "category", "SrcAddr": "category", "sTtl": "Int64", "State": object})
    frame = frame.assign(a=1j, b=Fraction(1, 3), c=[[1, "x"]] * len(frame), d=pd.Period("2020"), e=None)
    frame[7] = pd.cut(frame["SrcPkts"], 3)
    frame["f"] = pd.arrays.SparseArray(np.zeros(len(frame)))
    frame = frame.set_index(["DstAddr", "Cause"])
    before = frame.copy()
    result = fl5g.detect(frame)
    assert same(result, fl5g.detect(file)) and result.verdicts.index.equals(frame.index)
    pd.testing.assert_frame_equal(frame, before)


def test_verdicts_join_back_though_rows_are_rejected(frame, monkeypatch):
    monkeypatch.setattr(memory, "BATCH_ROWS", 700)
    whole = fl5g.detect(frame).verdicts["class"].to_numpy()
    frame.index = [f"flow {len(frame) - n}" for n in range(len(frame))]
    frame.loc[frame.index[[0, 1500]], "SrcPkts"] = np.nan
    frame.loc[frame.index[9], "Proto"] = "man"
    result = fl5g.detect(frame)
    joined = frame.join(result.verdicts)["class"]
    assert np.flatnonzero(joined != whole).tolist() == [0, 9, 1500] and joined.isna().sum() == 3
    assert (len(result.verdicts), result.rejected) == (len(frame) - 3, 2)
    assert "table: row 1500 skipped: SrcPkts is blank" in result.warnings


def test_several_inputs_are_told_apart(file, frame):
    verdicts = fl5g.detect([frame[:10], file, pa.table(frame[:5])]).verdicts
    sizes = verdicts.groupby("input", sort=False)["row"].max() + 1
    assert sizes.to_dict() == {"table-1": 10, str(file): len(frame), "table-3": 5}


def test_options_reach_the_engine(file, tmp_path):
    def victims(**options):
        return {alert.get("dest_ip") for alert in fl5g.detect(file, **options).alerts}

    (tmp_path / "allow.toml").write_text('[[allow]]\naddress = "192.0.2.10"\n')
    assert victims() - victims(allow=tmp_path / "allow.toml") == {"192.0.2.10"}
    with pytest.raises(fl5g.ConfigError, match="nowhere"):
        victims(subscriber_nets="nowhere")
    with pytest.raises(fl5g.ConfigError, match=r"allow\.toml"):
        victims(rules=tmp_path / "allow.toml")


def test_read_keeps_the_data_sets_label_error_and_unknown_labels(frame, tmp_path):
    frame = frame.drop(columns=["Class", "Attack Type"], errors="ignore").assign(**{"Attack Type": "Benign"})
    flood = {"Proto": "udp", "SrcPkts": 1, "SrcBytes": 42, "DstPkts": 0, "sTtl": 63}
    frame.loc[:9, list(flood)] = list(flood.values())
    frame.loc[10:14, "Attack Type"] = "Mystery"
    scores = fl5g.evaluate(frame)
    assert scores["relabelled"] >= 10 and scores["unknown_labels"] == 5
    assert fl5g.evaluate(fl5g.read(frame).to_pandas()) == scores
    both = [frame, frame.rename(columns={"Attack Type": "Class"})]
    assert fl5g.evaluate(fl5g.read(both))["confusion"] == fl5g.evaluate(both)["confusion"]
    (tmp_path / "map.toml").write_text('format = 1\n[labels]\nMystery = "SYNScan"\n')
    assert fl5g.evaluate(fl5g.read(frame), label_map=tmp_path / "map.toml")["rows"] == len(frame)


def test_without_pandas_verdicts_are_arrow_and_training_names_the_extra(file, monkeypatch):
    result = fl5g.detect(file)
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert len(result.verdicts) == len(result.verdicts["class"]) == 4000
    assert isinstance(result.verdicts, pa.Table)
    with pytest.raises(fl5g.MissingExtraError, match="`train` extra"):
        fl5g.train(file)


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda frame: fl5g.detect("no such file"), FileNotFoundError, "no such file"),
        (lambda frame: fl5g.detect([]), fl5g.InputError, "at least one"),
        (lambda frame: fl5g.detect(frame["Dur"]), TypeError, "not Series"),
        (lambda frame: fl5g.detect(frame[:0]), fl5g.InputError, "no flow records"),
        (lambda frame: fl5g.detect(pd.DataFrame()), fl5g.InputError, "columns are missing"),
        (lambda frame: fl5g.read(frame.drop(columns="Proto")), fl5g.InputError, "missing: Proto"),
        (lambda frame: fl5g.detect(frame, model=__file__), fl5g.ModelError, "not an ONNX file"),
        (lambda frame: fl5g.train(frame, seed=-1), fl5g.ConfigError, "seed must be"),
        (lambda frame: fl5g.compare([frame, frame]), fl5g.ConfigError, "given twice"),
        (lambda frame: fl5g.compare(frame, strategies=io.StringIO), fl5g.ConfigError, "must be a subclass"),
    ],
)
def test_mistakes_raise_what_is_documented(frame, call, kind, cause):
    with pytest.raises(kind, match=cause):
        call(frame)


def test_an_interruption_leaves_no_thread(frame, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(memory, "BATCH_ROWS", 50)
    monkeypatch.setattr(Pipeline, "process", interrupt)
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        fl5g.detect(frame)
    wait_for(lambda: set(threading.enumerate()) <= before)
