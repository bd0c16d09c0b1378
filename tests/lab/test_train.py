"""`fl5g train` and `fl5g evaluate`, and the paper profile behind them."""

import json

import numpy as np
import pytest

from fl5g_lab.labelled import live_rows
from fl5g_lab.paper import NUMBERS, PaperEncoding, read_paper
from fl5g_shared.errors import ModelError
from fl5g_shared.model.model import load_live
from tests.processes import run
from tests.records import EMPTY_UDP, HEADER, row, text

FLOOD = row(**EMPTY_UDP)


def labelled(path, column, *rows):
    path.write_bytes(text(*(",".join(pair) for pair in rows), header=f"{HEADER},{column}"))
    return path


def evaluate(*args):
    return json.loads(run("fl5g", "evaluate", *args, "--json").stdout)


def test_a_model_trained_at_one_station_holds_at_the_other_and_on_ordinary_traffic(data, tmp_path):
    model = tmp_path / "live.onnx"
    done = run("fl5g", "train", data / "5g-nidd/station1.csv", "--out", model)
    assert "relabelled 373" in done.stderr
    assert all(line.startswith("fl5g: ") for line in done.stderr.splitlines())
    assert load_live(model).info.baseline
    assert evaluate(data / "5g-nidd/station2.csv", "--model", model)["accuracy"] > 0.98
    assert evaluate("--model", model, "--ordinary", *data.glob("flows/benign/*"))["false_alarm_rate"] < 0.03


def test_a_paper_model_trains_on_tiny_classes_and_is_refused_for_a_stream(tmp_path):
    rows = [(row(Seq=seq), "Benign") for seq in range(30)] + [(FLOOD, "Benign"), (row(Dur=5), "SlowrateDoS")]
    rows += [(row(**EMPTY_UDP | {"sTtl": ttl}), "UDPScan") for ttl in (40, 41, 42)]
    path, model = labelled(tmp_path / "rows.csv", "Attack Type", *rows), tmp_path / "paper.onnx"
    run("fl5g", "train", path, "--profile", "paper", "--out", model)
    result = evaluate(path, "--model", model)
    assert (result["profile"], result["relabelled"], result["accuracy"]) == ("paper", 0, 1)
    with pytest.raises(ModelError, match="--profile live"):
        load_live(model)


def test_only_the_data_sets_labels_are_corrected(tmp_path):
    released = labelled(tmp_path / "a.csv", "Attack Type", (FLOOD, "Benign"), (row(), "Benign"), (row(), ""))
    operators = labelled(tmp_path / "b.csv", "Class", (FLOOD, "Benign"))
    flows, relabelled = live_rows([released, operators])
    assert (flows.label.tolist(), relabelled) == ([1, 0, 0], 1)
    assert evaluate(released)["recall"] == {"Benign": 1, "UDPFlood": 1}
    assert evaluate(released, "--as-released")["false_alarm_rate"] == 0.5
    assert "macro F1" in run("fl5g", "evaluate", released).stdout


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("train plain.csv --out m.onnx", "--ordinary"),
        ("train flood.csv --out flood.csv", "overwrite"),
        ("train flood.csv --out absent/m.onnx", "folder"),
        ("train flood.csv --out m.onnx --ordinary flood.csv", "labelled as attacks"),
        ("evaluate flood.csv --model plain.csv", "not an ONNX file"),
        ("evaluate", "at least one file"),
    ],
)
def test_mistakes_are_named(tmp_path, args, cause):
    (tmp_path / "plain.csv").write_bytes(text(row()))
    labelled(tmp_path / "flood.csv", "Class", (FLOOD, "UDPFlood"))
    done = run("fl5g", *args.split(), check=False, cwd=tmp_path)
    assert done.returncode == 1
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_the_paper_encoding_is_fitted_on_training_rows_alone(tmp_path):
    lines = [row(dTtl=40), row(dTtl=40), row(dTtl=60), FLOOD, row(Proto="sctp", dTtl="", Dur=900)]
    rows = read_paper(
        [labelled(tmp_path / "a.csv", "Flgs,Class", *((line, " e s ,Benign") for line in lines))]
    )
    rows = rows.distinct()
    assert len(rows) == 4
    encoding = PaperEncoding.fit([rows.take(np.array([0])), rows.take(np.array([1, 2]))])
    categories = ("Proto=tcp", "Proto=udp", "Cause=Start", "State=CON", "State=INT", "Flgs=e s")
    assert encoding.features == (*NUMBERS, *categories)
    x = encoding.encode(rows)
    unseen = dict(zip(encoding.features, x[3], strict=True))
    assert (unseen["dTtl"], unseen["Proto=tcp"], unseen["Proto=udp"], unseen["State=CON"]) == (50, 0, 0, 1)
    scaled = encoding.scaling.apply(x[:3])
    assert np.allclose(scaled.mean(axis=0), 0, atol=1e-5)
    assert set(scaled.std(axis=0).round(4)) == {0, 1}


def test_skipped_rows_are_counted_and_a_file_that_is_mostly_bad_is_refused(tmp_path):
    good, bad = (row(), "Benign"), (row(Dur="oops"), "Benign")
    result = evaluate(labelled(tmp_path / "a.csv", "Class", *[good] * 7, *[bad] * 3))
    assert (result["rows"], result["skipped"]) == (7, 3)
    done = run("fl5g", "evaluate", labelled(tmp_path / "b.csv", "Class", good, *[bad] * 99), check=False)
    assert done.returncode == 1 and "99 of its 100 rows cannot be used" in done.stderr and not done.stdout
