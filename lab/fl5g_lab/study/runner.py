"""Running a study's trials, and summarising them for results.json.

Each finished trial is saved, so an interrupted study resumes.
"""

import hashlib
import logging
import statistics
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from fl5g_coordinator.settings import LearningSettings, is_own
from fl5g_lab.study.datasets import Identity, StationData, identify, partition, read_station, read_stations
from fl5g_lab.study.design import ALONE, CENTRAL, TREES, Profile, StudyConfig, title
from fl5g_lab.study.profiles import Prepared, prepare
from fl5g_lab.study.trials import Round, trial
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.formats import Stored
from fl5g_shared.model.features import FEATURES
from fl5g_shared.model.scores import Scores

FORMAT = 1  # of results.json
Results = dict[str, Any]

log = logging.getLogger(__name__)


class Trial(Stored):
    WHAT = "a saved trial; remove it to run that trial again"
    MAX_BYTES = 2**28

    settings: LearningSettings
    training_rows: list[int]
    dropped: int
    rounds: list[Round]

    @property
    def chosen(self) -> int:
        """The place of the round that did best on validation rows; of equals, the last."""
        return max(range(len(self.rounds)), key=lambda place: (self.rounds[place].validation, place))


Trials = dict[Profile, dict[str, list[Trial]]]  # by profile and method, one for each seed


class Study:
    def __init__(self, config: StudyConfig, out: Path) -> None:
        self.config = config
        self.inputs = [identify(name) for name in config.files]
        self.test_input: Identity | None = identify(config.test) if config.test else None
        self._saved = out / "trials"
        self._station_data = read_stations(config)
        self._test_file = read_station(config.test, config) if config.test else None

    def run(self) -> Trials:
        self._saved.mkdir(parents=True, exist_ok=True)
        trials: Trials = {
            profile: {name: [] for name in self._methods(profile)} for profile in self._profiles()
        }
        per_seed = sum(self._length(name) for names in trials.values() for name in names)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("", total=per_seed * len(self.config.seeds))
            for profile, methods in trials.items():
                for seed in self.config.seeds:
                    prepared = None  # frees the last seed's rows before these are made
                    for name, results in methods.items():
                        bar.update(task, description=f"{profile}, seed {seed}, {title(name)}")
                        path = self._path(profile, seed, name)
                        if path.exists() and not is_own(name):  # its code may have changed
                            bar.advance(task, self._length(name))
                        else:
                            prepared = prepared or self._prepare(profile, seed)
                            _run_trial(
                                name, prepared, self.config.given.get(name), lambda: bar.advance(task)
                            ).write(path)
                            if not bar.console.is_terminal:
                                log.info("%s, seed %d: %s is done", profile, seed, title(name))
                        results.append(Trial.read(path))
        return trials

    def _profiles(self) -> list[Profile]:
        has_columns = all(data.paper is not None for data in (*self._station_data, self._test_file) if data)
        return [profile for profile in self.config.profiles if profile == "live" or has_columns]

    def _methods(self, profile: Profile) -> list[str]:
        alone = [f"{ALONE}{n + 1}" for n in range(self.config.stations or len(self._station_data))]
        with_baselines = self.config.baselines and profile != "as-published"
        return [*self.config.strategies, *([CENTRAL, TREES, *alone] if with_baselines else [])]

    def _length(self, method: str) -> int:
        return 1 if method == TREES else self.config.learning.rounds

    def _prepare(self, profile: Profile, seed: int) -> Prepared:
        config = self.config
        station_data: Sequence[StationData] = self._station_data
        if config.stations:
            station_data = partition(station_data[0], config.stations, config.skew, seed)
        return prepare(profile, station_data, self._test_file, config, seed)

    def _path(self, profile: Profile, seed: int, method: str) -> Path:
        """Named for all that the trial depends on, so that another study's results are never picked up."""
        config = self.config
        contents = [one and one.sha256 for one in (*self.inputs, self.test_input)]
        contents += [identify(config.label_map).sha256] if config.label_map else []
        options = config.stations, config.skew, config.steps, config.learning
        key = msgspec.json.encode((version("fl5g"), FEATURES, contents, *options))
        digest = hashlib.sha256(key).hexdigest()[:12]
        return self._saved / f"{profile}-{seed}-{method.replace(':', '.')}-{digest}.json"


def _run_trial(method: str, prepared: Prepared, given: object, tick: Callable[[], None]) -> Trial:
    rounds: list[Round] = []
    for scored in trial(method, prepared, given):
        if scored.error:
            log.warning("round %d is lost: %s", len(rounds) + 1, scored.error)
        rounds.append(scored)
        tick()
    sizes = [len(station.training.y) for station in prepared.stations]
    return Trial(prepared.settings, sizes, prepared.dropped, rounds)


def results_of(study: Study, trials: Trials) -> Results:
    """Each figure's mean over the seeds, and under `_sd` its standard deviation."""
    config = study.config
    profiles = {profile: _profile(methods, config.strategies) for profile, methods in trials.items()}
    primary: Profile = config.profiles[0]
    return {
        "format": FORMAT,
        "release": version("fl5g"),
        "profile": primary,
        "rounds": config.learning.rounds,
        "seeds": list(config.seeds),
        "inputs": msgspec.to_builtins(study.inputs),
        "test_file": msgspec.to_builtins(study.test_input),
        "dealt": config.stations and {"stations": config.stations, "skew": config.skew},
        "classes": list(CLASSES),
        "strategies": profiles[primary]["strategies"],
        "baselines": profiles[primary]["baselines"],
        "profiles": profiles,
    }


def _profile(methods: dict[str, list[Trial]], strategies: Sequence[str]) -> Results:
    seeds = methods[strategies[0]]
    firsts = [trial.rounds[0] for trial in seeds]
    return {
        "settings": msgspec.to_builtins(seeds[0].settings),
        "training_rows": seeds[0].training_rows,
        "test_rows": firsts[0].primary.rows,
        "mislabelled_rows_dropped": seeds[0].dropped,
        "test_rows_also_in_training": statistics.mean(
            1 - one.unseen.scores.rows / one.primary.rows for one in firsts
        ),
        "strategies": {name: _method(methods[name]) for name in strategies},
        "baselines": {name: _method(one) for name, one in methods.items() if name not in strategies},
    }


def _method(seeds: Sequence[Trial]) -> Results:
    """Figures are those of each seed's chosen round, on the --test file if there is one."""
    chosen = [trial.rounds[trial.chosen] for trial in seeds]
    every_round = [one for trial in seeds for one in trial.rounds]
    unseen = [one.unseen.scores for one in chosen]
    pooled = Scores.pooled(one.primary for one in chosen)
    return {
        **_figures([one.primary for one in chosen]),
        **_spread("unseen_accuracy", (one.accuracy for one in unseen if one.rows)),
        **_spread("last_round_accuracy", (trial.rounds[-1].primary.accuracy for trial in seeds)),
        **_spread("best_round_accuracy", (max(one.primary.accuracy for one in t.rounds) for t in seeds)),
        "chosen_rounds": [trial.chosen + 1 for trial in seeds],
        "recall": pooled.recall,
        "confusion": pooled.confusion.tolist(),
        "stations": [
            _figures([score.scores for score in station])
            for station in zip(*(one.stations for one in chosen), strict=True)
        ],
        "all_stations": _figures([one.pooled for one in chosen]),
        "per_round": [_round(ones) for ones in zip(*(trial.rounds for trial in seeds), strict=True)],
        "refused_rounds": sum(one.refused for one in every_round),
        "errors": sorted({one.error for one in every_round if one.error}),
        "seconds_per_round": statistics.median(one.seconds for one in every_round),
        "bytes_per_round": round(statistics.mean(one.bytes for one in every_round)),
    }


def _round(seeds: Sequence[Round]) -> Results:
    return {
        **_spread("accuracy", (one.primary.accuracy for one in seeds)),
        **_spread("f1", (one.primary.macro_f1 for one in seeds)),
        **_spread("validation_accuracy", (one.validation for one in seeds)),
    }


def _figures(seeds: Sequence[Scores]) -> Results:
    seeds = [scores for scores in seeds if scores.rows]
    return {
        **_spread("accuracy", (scores.accuracy for scores in seeds)),
        **_spread("f1", (scores.macro_f1 for scores in seeds)),
        **_spread("weighted_f1", (scores.weighted_f1 for scores in seeds)),
        **_spread("balanced_accuracy", (scores.balanced_accuracy for scores in seeds)),
        **_spread("false_alarm_rate", (scores.false_alarm_rate for scores in seeds)),
    }


def _spread(name: str, values: Iterable[float | None]) -> Results:
    known = [value for value in values if value is not None]
    return {
        name: statistics.mean(known) if known else None,
        f"{name}_sd": statistics.stdev(known) if len(known) > 1 else None,
    }
