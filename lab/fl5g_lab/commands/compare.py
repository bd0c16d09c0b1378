"""`fl5g compare`"""

import argparse
import json
import logging
from pathlib import Path

from msgspec import structs

from fl5g_coordinator.settings import STRATEGIES, CoordinatorSettings
from fl5g_lab.study.design import MAX_STATIONS, PAPER_STRATEGIES, Profile, StudyConfig
from fl5g_shared.cli import command, config
from fl5g_shared.errors import ConfigError
from fl5g_shared.federation.plan import MAX_STEPS
from fl5g_shared.files import write_atomically

MAX_ROUNDS, MAX_SEEDS, MAX_SEED = 1000, 100, 2**31

log = logging.getLogger(__name__)


def add_to(commands: command.Commands) -> None:
    summary = "compare the aggregation strategies on labelled flows, and write a report"
    parser = commands.add_parser("compare", help=summary, description=summary)
    add = parser.add_argument
    add("files", metavar="STATION_FILE", type=Path, nargs="+", help="one for each station, or Combined.csv")
    add("--out", metavar="DIR", type=Path, required=True, help="an interrupted study resumes from here")
    add("--profile", choices=("live", "paper"), default="live", help="the primary one (default: live)")
    add("--one-profile", action="store_true", help="do not run the other profile beside it")
    add("--as-published", action="store_true", help="also oversample before splitting, as the paper did")
    add("--test", metavar="FILE", type=Path, help="score on this file too, and report its figures first")
    add("--rounds", metavar="N", type=int, help="(default: 10)")
    add("--seeds", metavar="N", type=int, default=1, help="how many times to repeat it all (default: 1)")
    add("--seed", type=int, default=0, help="the first seed (default: 0)")
    add("--strategy", choices=STRATEGIES, action="append", help="may be repeated (default: the paper's five)")
    add("--no-baselines", action="store_true", help="leave out training alone, in one place, and trees")
    add("--stations", metavar="N", type=int, help="split one file among N stations")
    add("--skew", metavar="ALPHA", type=float, help="split by Dirichlet label skew; 0.1 is strong, 10 mild")
    add("--steps", metavar="N", type=int, help="local steps in a round (default: at least one pass)")
    add("--config", metavar="TOML", type=Path, help="a coordinator's configuration, for its [learning] table")
    parser.set_defaults(handler=_compare)


def _compare(args: argparse.Namespace) -> int:
    design = _design(args)
    args.out.mkdir(parents=True, exist_ok=True)

    from fl5g_lab.study.report import overview, write_report
    from fl5g_lab.study.runner import Study, results_of
    from fl5g_shared.cli.display import show

    for name in "flwr", "fl5g_shared.federation.station", "fl5g_coordinator":  # the report counts refusals
        logging.getLogger(name).setLevel(logging.ERROR)
    study = Study(design, args.out)
    results = results_of(study, study.run())
    write_atomically(args.out / "results.json", json.dumps(results, indent=1).encode())
    report = write_report(results, args.out)
    show(overview(results, profile) for profile in results["profiles"])
    log.info("wrote %s and results.json", report)
    return 0


def _design(args: argparse.Namespace) -> StudyConfig:
    _check(args)
    profiles: list[Profile] = [args.profile]
    if not args.one_profile:
        profiles.append("paper" if args.profile == "live" else "live")
    if args.as_published:
        profiles.append("as-published")
    learning = config.load(CoordinatorSettings, args.config).learning
    return StudyConfig(
        files=tuple(map(str, args.files)),
        profiles=tuple(profiles),
        test=args.test and str(args.test),
        strategies=tuple(dict.fromkeys(args.strategy or PAPER_STRATEGIES)),
        baselines=not args.no_baselines,
        seeds=tuple(range(args.seed, args.seed + args.seeds)),
        stations=args.stations,
        skew=args.skew,
        steps=args.steps,
        learning=structs.replace(learning, rounds=args.rounds or learning.rounds),
    )


def _check(args: argparse.Namespace) -> None:
    limits = {
        "rounds": (1, MAX_ROUNDS),
        "seeds": (1, MAX_SEEDS),
        "seed": (0, MAX_SEED),
        "stations": (2, MAX_STATIONS),
        "steps": (1, MAX_STEPS),
        "skew": (0.001, 1000),
    }
    for name, (least, most) in limits.items():
        if getattr(args, name) is not None and not least <= getattr(args, name) <= most:
            raise ConfigError(f"--{name} must be from {least} to {most}")
    if args.stations and len(args.files) > 1:
        raise ConfigError("--stations splits one file; with several, each is a station")
    if args.skew and not args.stations:
        raise ConfigError("--skew needs --stations N")
    if len(args.files) > MAX_STATIONS:
        raise ConfigError(f"at most {MAX_STATIONS} stations can be compared")
    paths = [*args.files, *([args.test] if args.test else [])]
    for path in paths:
        if not path.is_file():
            raise ConfigError(f"{path} is not a file")
    if len({path.resolve() for path in paths}) < len(paths):
        raise ConfigError("a file is given twice, which would put test rows into training")
