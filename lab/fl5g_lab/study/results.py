"""results.json: each figure's mean over the seeds, and beside it, under `_sd`, its standard deviation."""

import statistics
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from fl5g_lab.study.design import Track
from fl5g_lab.study.runner import Study, Trial, Trials
from fl5g_lab.study.trials import Round
from fl5g_shared.learning.scores import Scores
from fl5g_shared.vocabulary import CLASSES

FORMAT = 1
Results = dict[str, Any]


def results_of(study: Study, trials: Trials) -> Results:
    design = study.design
    tracks = {track: _track(contenders, design.strategies) for track, contenders in trials.items()}
    headline: Track = design.tracks[0]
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
