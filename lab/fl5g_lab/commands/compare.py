"""`fl5g compare`"""

import argparse
import logging
from pathlib import Path

from fl5g_coordinator.settings import STRATEGY_CHOICES
from fl5g_shared.cli import command
from fl5g_shared.cli.display import show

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
    add("--strategy", action="append", help=f"{STRATEGY_CHOICES}; repeatable (default: the paper's five)")
    add("--no-baselines", action="store_true", help="leave out training alone, in one place, and trees")
    add("--stations", metavar="N", type=int, help="split one file among N stations")
    add("--skew", metavar="ALPHA", type=float, help="split by Dirichlet label skew; 0.1 is strong, 10 mild")
    add("--steps", metavar="N", type=int, help="local steps in a round (default: at least one pass)")
    add("--config", metavar="TOML", type=Path, help="a coordinator's configuration, for its [learning] table")
    command.add_label_map_flag(parser)
    parser.set_defaults(handler=_compare)


def _compare(args: argparse.Namespace) -> int:
    from fl5g_lab.tasks.compare import compare, design

    config = design(
        args.files,
        profile=args.profile,
        one_profile=args.one_profile,
        as_published=args.as_published,
        test=args.test,
        rounds=args.rounds,
        seeds=args.seeds,
        seed=args.seed,
        strategies=args.strategy,
        baselines=not args.no_baselines,
        stations=args.stations,
        skew=args.skew,
        steps=args.steps,
        config=args.config,
        label_map=args.label_map,
    )
    results = compare(config, args.out)

    from fl5g_lab.study.report import overview

    show(overview(results, profile) for profile in results["profiles"])
    log.info("wrote %s and results.json", args.out / "report.html")
    return 0
