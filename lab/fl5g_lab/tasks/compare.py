"""From `compare`'s options to a checked design, and from that to results.json and the report."""

import json
import logging
import sys
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any, Literal

from msgspec import structs

from fl5g_coordinator.settings import (
    STRATEGIES,
    STRATEGY_CHOICES,
    CoordinatorSettings,
    LearningSettings,
    is_own,
)
from fl5g_lab.study.design import MAX_STATIONS, PAPER_STRATEGIES, Profile, StudyConfig
from fl5g_shared.cli.config import load
from fl5g_shared.errors import ConfigError
from fl5g_shared.federation.plan import MAX_STEPS
from fl5g_shared.files import write_atomically
from fl5g_shared.flows.memory import InMemory, Input

LIMITS = {
    "rounds": (1, 1000),
    "seeds": (1, 100),
    "seed": (0, 2**31),
    "stations": (2, MAX_STATIONS),
    "steps": (1, MAX_STEPS),
    "skew": (0.001, 1000),
}


def design(
    inputs: Sequence[Input],
    *,
    profile: Literal["live", "paper"] = "live",
    one_profile: bool = False,
    as_published: bool = False,
    test: Input | None = None,
    rounds: int | None = None,
    seeds: int = 1,
    seed: int = 0,
    strategies: Sequence[object] | None = None,
    baselines: bool = True,
    stations: int | None = None,
    skew: float | None = None,
    steps: int | None = None,
    config: Path | None = None,
    label_map: Path | None = None,
) -> StudyConfig:
    _check_limits(rounds=rounds, seeds=seeds, seed=seed, stations=stations, steps=steps, skew=skew)
    if profile not in ("live", "paper"):
        raise ConfigError(f"--profile must be live or paper, not {profile!r}")
    if stations and len(inputs) > 1:
        raise ConfigError("--stations splits one file; with several, each is a station")
    if skew and not stations:
        raise ConfigError("--skew needs --stations N")
    if len(inputs) > MAX_STATIONS:
        raise ConfigError(f"at most {MAX_STATIONS} stations can be compared")
    _check_inputs([*inputs, *([test] if test else [])])
    profiles: list[Profile] = [profile]
    if not one_profile:
        profiles.append("paper" if profile == "live" else "live")
    if as_published:
        profiles.append("as-published")
    learning = load(CoordinatorSettings, config).learning
    usual = [*PAPER_STRATEGIES, *filter(is_own, [learning.strategy])]
    named = _named(strategies or usual, learning)
    return StudyConfig(
        files=tuple(inputs),
        profiles=tuple(profiles),
        test=test,
        strategies=tuple(named),
        baselines=baselines,
        seeds=tuple(range(seed, seed + seeds)),
        stations=stations,
        skew=skew,
        steps=steps,
        label_map=label_map,
        learning=structs.replace(learning, rounds=rounds or learning.rounds),
        given=named,
    )


def compare(config: StudyConfig, out: Path, report: bool = True) -> dict[str, Any]:
    """What is written to results.json."""
    out.mkdir(parents=True, exist_ok=True)

    from fl5g_lab.study.report import write_report
    from fl5g_lab.study.runner import Study, results_of

    for name in "flwr", "fl5g_shared.federation.station", "fl5g_coordinator":  # the report counts refusals
        logging.getLogger(name).setLevel(logging.ERROR)
    study = Study(config, out)
    results = results_of(study, study.run())
    write_atomically(out / "results.json", json.dumps(results, indent=1).encode())
    if report:
        write_report(results, out)
    return results


def _named(strategies: Sequence[object], learning: LearningSettings) -> dict[str, object]:
    """Each class or instance by `module:Class`, and None for each name. Users' own are tried out."""
    named: dict[str, object] = {}
    for strategy in strategies:
        if isinstance(strategy, str):
            if strategy not in STRATEGIES and not is_own(strategy):
                raise ConfigError(f"the strategy {strategy!r} is not one of {STRATEGY_CHOICES}")
            named.setdefault(strategy)
            continue
        kind = strategy if isinstance(strategy, type) else type(strategy)
        path = f"{kind.__module__}:{kind.__name__}"
        numbered = (f"{path}_{number}" for number in count(2))
        named[next(name for name in chain([path], numbered) if name not in named)] = strategy
    for name in filter(is_own, named):
        from fl5g_coordinator.training.own_strategy import instance

        if (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)  # last, so that no file there stands in for a library
        instance(name, learning, named[name])
    return named


def _check_limits(**values: float | None) -> None:
    for name, value in values.items():
        least, most = LIMITS[name]
        if value is not None and not least <= value <= most:
            raise ConfigError(f"--{name} must be from {least} to {most}")


def _check_inputs(inputs: Sequence[Input]) -> None:
    paths = [Path(one) for one in inputs if not isinstance(one, InMemory)]
    for path in paths:
        if not path.is_file():
            raise ConfigError(f"{path} is not a file")
    tables = [one.table for one in inputs if isinstance(one, InMemory)]
    repeated = any(table.equals(other) for place, table in enumerate(tables) for other in tables[:place])
    if repeated or len({path.resolve() for path in paths}) < len(paths):
        raise ConfigError("a file is given twice, which would put test rows into training")
