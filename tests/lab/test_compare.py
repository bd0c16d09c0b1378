import json
import re
import shutil
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import numpy as np
import pytest

from fl5g_coordinator.settings import LearningSettings
from fl5g_lab.study import datasets, runner
from fl5g_lab.study.datasets import partition, read_stations
from fl5g_lab.study.design import PAPER_STRATEGIES, StudyConfig
from fl5g_lab.study.profiles import prepare
from fl5g_lab.study.report import write_report
from fl5g_lab.study.runner import Study, results_of
from fl5g_shared.errors import InputError
from fl5g_shared.flows.schema import CLASSES
from tests.processes import run

TWO_ROUNDS = LearningSettings(rounds=2)


@pytest.fixture(scope="module")
def files(data):
    return tuple(str(path) for path in sorted(data.glob("5g-nidd/*.csv")))


@pytest.fixture(scope="module")
def sites(files):
    return read_stations(StudyConfig(files))


def brief(files, **changes):
    options = {"profiles": ("live",), "strategies": ("fedavg",), "baselines": False, "steps": 30}
    return StudyConfig(files, **{"learning": TWO_ROUNDS, **options, **changes})


def results(design, out):
    study = Study(design, out)
    return results_of(study, study.run())


def timeless(value):
    return re.sub(r'"seconds_per_round": [^,]+', "", json.dumps(value))


def test_the_command_writes_results_a_report_and_figures(files, tmp_path):
    odd = shutil.copy(files[0], tmp_path / "<script>[red]&.csv")
    out = tmp_path / "study"
    done = run("fl5g", "compare", odd, files[1], "--out", out, "--rounds", 2, "--steps", 60, "--as-published")
    found = json.loads((out / "results.json").read_text())
    assert tuple(found["strategies"]) == PAPER_STRATEGIES and "FedYogi" in done.stdout
    assert all(0.6 < one[name] <= 1 for one in found["strategies"].values() for name in ("accuracy", "f1"))
    assert list(found["profiles"]) == ["live", "paper", "as-published"]
    assert list(found["baselines"]) == ["central", "trees", "alone-1", "alone-2"]
    assert len(found["baselines"]["alone-1"]["stations"]) == 2
    assert found["profiles"]["live"]["mislabelled_rows_dropped"] == 373
    assert 0.2 < found["profiles"]["live"]["test_rows_also_in_training"] < 0.9
    assert found["profiles"]["as-published"]["settings"]["fedadam"]["beta_1"] == 0.9

    page = (out / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert "not the official" in page and "97.89" in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)"', page))
    figures = list((out / "figures").iterdir())
    assert len(figures) == 6 and all(
        ElementTree.parse(path).getroot().tag.endswith("svg") for path in figures
    )


def test_own_strategies_come_from_the_current_folder_and_a_failure_costs_a_round(files, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from flwr.serverapp.strategy import FedAvg\n"
        "class Late(FedAvg):\n"
        "    def aggregate_train(self, server_round, replies):\n"
        "        1 / (server_round - 1)\n"
        "        return super().aggregate_train(server_round, replies)\n"
    )
    options = "--strategy mine:Late --out . --rounds 3 --steps 40 --one-profile --no-baselines"
    done = run("fl5g", "compare", *files, *options.split(), cwd=tmp_path)
    found = json.loads((tmp_path / "results.json").read_text())["strategies"]["mine:Late"]
    assert (len(found["per_round"]), found["refused_rounds"]) == (3, 1) and found["accuracy"] > 0.6
    assert found["errors"][0].endswith("division by zero (line 4)") and "round 1 is lost" in done.stderr
    assert "mine:Late" in (tmp_path / "report.html").read_text()


def test_an_interrupted_study_resumes_and_gives_the_same_figures(files, tmp_path, monkeypatch):
    design = brief(files, strategies=("fedavg", "fedyogi"), seeds=(0, 1))
    whole, started, trial = results(design, tmp_path / "whole"), [], runner.trial

    def interrupted_once(method, *args):
        started.append(method)
        if len(started) == 3:
            raise KeyboardInterrupt
        return trial(method, *args)

    monkeypatch.setattr(runner, "trial", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        results(design, tmp_path / "broken")
    assert timeless(results(design, tmp_path / "broken")) == timeless(whole)
    assert len(started) == 5 and whole["strategies"]["fedavg"]["accuracy_sd"] > 0

    results(brief(files, steps=31), tmp_path / "broken")
    assert len(started) == 6, "another study's trials must not be picked up"


def test_a_test_file_gives_the_primary_figures(files, tmp_path):
    found = results(brief(files[:1], test=files[1], stations=3, profiles=("paper",)), tmp_path)
    fedavg = found["strategies"]["fedavg"]
    assert np.sum(fedavg["confusion"]) == 2772
    assert fedavg["accuracy"] == pytest.approx(np.trace(fedavg["confusion"]) / 2772)
    assert fedavg["accuracy"] != fedavg["all_stations"]["accuracy"]


def test_strong_skew_may_leave_stations_empty(files, tmp_path):
    design = brief(files[:1], stations=12, skew=0.01, steps=5, profiles=("live", "paper"))
    found = results(design, tmp_path)
    assert 0 in found["profiles"]["paper"]["training_rows"]
    assert "Dirichlet(0.01)" in write_report(found, tmp_path).read_text()


def test_a_partition_shares_out_every_row_once(sites):
    def counts(skew):
        return np.array(
            [np.bincount(one.flows.label, minlength=9) for one in partition(sites[0], 4, skew, 0)]
        )

    assert np.ptp(counts(None), axis=0).max() <= 1 < np.ptp(counts(0.1), axis=0).min()
    assert counts(0.1).sum(axis=0).tolist() == np.bincount(sites[0].flows.label).tolist()


def test_combined_is_split_where_its_index_restarts(files, tmp_path):
    first, second = (Path(name).read_text() for name in files)
    (tmp_path / "Combined.csv").write_text(first + second.partition("\n")[2])
    assert [len(site.flows) for site in read_stations(StudyConfig((str(tmp_path / "Combined.csv"),)))] == [
        3228,
        2772,
    ]
    with pytest.raises(InputError, match="--stations N"):
        read_stations(StudyConfig(files[:1]))


def test_test_rows_are_the_same_for_every_seed_and_in_no_other_part(sites):
    first, second = sites[0].parts(0), sites[0].parts(1)
    assert (np.sum(first, axis=0) == 1).all()
    assert (first[2] == second[2]).all() and (first[1] != second[1]).any()


def test_only_as_published_scores_synthetic_rows(files, sites):
    paper, as_published = (
        prepare(profile, sites, None, StudyConfig(files), 0) for profile in ("paper", "as-published")
    )
    assert [len(rows.y) for rows in paper.tests] == [site.test.sum() for site in sites]
    assert np.ptp(np.bincount(paper.stations[0].training.y)) == 0
    station = as_published.stations[0]
    largest = np.bincount(sites[0].paper.distinct().labels).max()
    assert len(station.training.y) + len(station.held_out.y) == len(CLASSES) * largest


def test_the_paper_profile_is_fitted_on_training_rows_only(files):
    sites = read_stations(StudyConfig(files))
    before = prepare("paper", sites, None, StudyConfig(files), 0)
    sites[0].paper.numbers[~sites[0].parts(0)[0]] *= 1000
    after = prepare("paper", sites, None, StudyConfig(files), 0)
    assert before.untrained.scaling == after.untrained.scaling
    assert np.array_equal(before.stations[0].training.x, after.stations[0].training.x)


def test_official_files_are_known_by_checksum_and_not_by_name(tmp_path, monkeypatch):
    (tmp_path / "BTS_1.csv").write_text("not it")
    found = datasets.identify(tmp_path / "BTS_1.csv")
    assert found.official is None
    monkeypatch.setitem(datasets.OFFICIAL_FILES, found.sha256, "BTS_2.csv")
    assert datasets.identify(tmp_path / "BTS_1.csv").official == "BTS_2.csv"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--rounds", 0], "--rounds must be"),
        (["--skew", 0.5], "needs --stations"),
        (["--stations", 2, "--skew", "nan"], "--skew must be"),
        (["--test", "absent.csv"], "is not a file"),
        (["--test", __file__], "given twice"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    done = run("fl5g", "compare", __file__, "--out", tmp_path / "out", *options, check=False)
    assert done.returncode == 1 and message in done.stderr and not (tmp_path / "out").exists()
