"""Running a whole study. Each finished trial is saved, so an interrupted study resumes."""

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

from fl5g_coordinator.settings import LearningSettings
from fl5g_lab.study.datasets import Input, StationData, identify, partition, read_station, read_stations
from fl5g_lab.study.design import ALONE, CENTRAL, TREES, Profile, StudyConfig, title
from fl5g_lab.study.profiles import Prepared, prepare
from fl5g_lab.study.trials import Round, trial
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.formats import Stored
from fl5g_shared.model.features import FEATURES
from fl5g_shared.model.scores import Scores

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


Trials = dict[Profile, dict[str, list[Trial]]]  # by track and contender, one for each seed


class Study:
    def __init__(self, design: StudyConfig, out: Path) -> None:
        self.design = design
        self.inputs = [identify(Path(name)) for name in design.files]
        self.test_input: Input | None = identify(Path(design.test)) if design.test else None
        self._saved = out / "trials"
        self._sites = read_stations(design)
        self._test_file = read_station(Path(design.test), design) if design.test else None

    def run(self) -> Trials:
        self._saved.mkdir(parents=True, exist_ok=True)
        trials: Trials = {track: {name: [] for name in self._contenders(track)} for track in self._tracks()}
        total = sum(self._length(name) for names in trials.values() for name in names) * len(
            self.design.seeds
        )
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("", total=total)
            for track, contenders in trials.items():
                for seed in self.design.seeds:
                    prepared = None  # and the last seed's rows are let go before these are made
                    for name, results in contenders.items():
                        bar.update(task, description=f"{track}, seed {seed}, {title(name)}")
                        path = self._path(track, seed, name)
                        if path.exists():
                            bar.advance(task, self._length(name))
                        else:
                            prepared = prepared or self._prepare(track, seed)
                            _run_trial(name, prepared, lambda: bar.advance(task)).write(path)
                            if not bar.console.is_terminal:
                                log.info("%s, seed %d: %s is done", track, seed, title(name))
                        results.append(Trial.read(path))
        return trials

    def _tracks(self) -> list[Profile]:
        has_columns = all(site.paper is not None for site in (*self._sites, self._test_file) if site)
        return [track for track in self.design.tracks if track == "live" or has_columns]

    def _contenders(self, track: Profile) -> list[str]:
        alone = [f"{ALONE}{n + 1}" for n in range(self.design.stations or len(self._sites))]
        with_baselines = self.design.baselines and track != "as-published"
        return [*self.design.strategies, *([CENTRAL, TREES, *alone] if with_baselines else [])]

    def _length(self, contender: str) -> int:
        return 1 if contender == TREES else self.design.learning.rounds

    def _prepare(self, track: Profile, seed: int) -> Prepared:
        design = self.design
        sites: Sequence[StationData] = self._sites
        if design.stations:
            sites = partition(sites[0], design.stations, design.skew, seed)
        return prepare(track, sites, self._test_file, design, seed)

    def _path(self, track: Profile, seed: int, contender: str) -> Path:
        """Named for all that the trial depends on, so that another study's results are never picked up."""
        design = self.design
        contents = [one and one.sha256 for one in (*self.inputs, self.test_input)]
        grounds = (
            version("fl5g"),
            FEATURES,
            contents,
            design.stations,
            design.skew,
            design.steps,
            design.learning,
        )
        digest = hashlib.sha256(msgspec.json.encode(grounds)).hexdigest()[:12]
        return self._saved / f"{track}-{seed}-{contender}-{digest}.json"


def _run_trial(contender: str, prepared: Prepared, tick: Callable[[], None]) -> Trial:
    rounds = []
    for scored in trial(contender, prepared):
        rounds.append(scored)
        tick()
    sizes = [len(station.training.y) for station in prepared.stations]
    return Trial(prepared.settings, sizes, prepared.dropped, rounds)


# MERGED fl5g_lab.study.results:
# results.json: each figure's mean over the seeds, and beside it, under `_sd`, its standard deviation.


FORMAT = 1
Results = dict[str, Any]


def results_of(study: Study, trials: Trials) -> Results:
    design = study.design
    tracks = {track: _track(contenders, design.strategies) for track, contenders in trials.items()}
    headline: Profile = design.tracks[0]
    return {
        "format": FORMAT,
        "release": version("fl5g"),
        "profile": headline,
        "rounds": design.learning.rounds,
        "seeds": list(design.seeds),
        "inputs": msgspec.to_builtins(study.inputs),
        "test_file": msgspec.to_builtins(study.test_input),
        "dealt": design.stations and {"stations": design.stations, "skew": design.skew},
        "classes": list(CLASSES),
        "strategies": tracks[headline]["strategies"],
        "baselines": tracks[headline]["baselines"],
        "profiles": tracks,
    }


def _track(contenders: dict[str, list[Trial]], strategies: Sequence[str]) -> Results:
    seeds = contenders[strategies[0]]
    firsts = [trial.rounds[0] for trial in seeds]
    return {
        "settings": msgspec.to_builtins(seeds[0].settings),
        "training_rows": seeds[0].training_rows,
        "test_rows": firsts[0].headline.rows,
        "mislabelled_rows_dropped": seeds[0].dropped,
        "test_rows_also_in_training": statistics.mean(
            1 - one.unseen.scores.rows / one.headline.rows for one in firsts
        ),
        "strategies": {name: _contender(contenders[name]) for name in strategies},
        "baselines": {name: _contender(one) for name, one in contenders.items() if name not in strategies},
    }


def _contender(seeds: Sequence[Trial]) -> Results:
    """Figures are those of each seed's chosen round, on the --test file if there is one."""
    chosen = [trial.rounds[trial.chosen] for trial in seeds]
    every_round = [one for trial in seeds for one in trial.rounds]
    pooled = Scores.pooled(one.headline for one in chosen)
    return {
        **_figures([one.headline for one in chosen]),
        **_spread("unseen_accuracy", (_accuracy(one.unseen.scores) for one in chosen)),
        **_spread("last_round_accuracy", (trial.rounds[-1].headline.accuracy for trial in seeds)),
        **_spread("best_round_accuracy", (max(one.headline.accuracy for one in t.rounds) for t in seeds)),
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
        "seconds_per_round": statistics.median(one.seconds for one in every_round),
        "bytes_per_round": round(statistics.mean(one.bytes for one in every_round)),
    }


def _round(seeds: Sequence[Round]) -> Results:
    return {
        **_spread("accuracy", (one.headline.accuracy for one in seeds)),
        **_spread("f1", (one.headline.macro_f1 for one in seeds)),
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


def _accuracy(scores: Scores) -> float | None:
    return scores.accuracy if scores.rows else None


def _spread(name: str, values: Iterable[float | None]) -> Results:
    known = [value for value in values if value is not None]
    return {
        name: statistics.mean(known) if known else None,
        f"{name}_sd": statistics.stdev(known) if len(known) > 1 else None,
    }
