"""Running a whole study. Each finished trial is saved, so an interrupted study resumes."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from fl5g_coordinator.learning.settings import LearningSettings
from fl5g_lab.study.design import ALONE, CENTRAL, TREES, Design, Track, title
from fl5g_lab.study.published import Input, identify
from fl5g_lab.study.sites import Site, deal, read_site, read_sites
from fl5g_lab.study.tracks import Prepared, prepare
from fl5g_lab.study.trials import Round, trial
from fl5g_shared.learning.features import FEATURES
from fl5g_shared.process.stored import Stored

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


Trials = dict[Track, dict[str, list[Trial]]]  # by track and contender, one for each seed


class Study:
    def __init__(self, design: Design, out: Path) -> None:
        self.design = design
        self.inputs = [identify(Path(name)) for name in design.files]
        self.test_input: Input | None = identify(Path(design.test)) if design.test else None
        self._saved = out / "trials"
        self._sites = read_sites(design)
        self._test_file = read_site(Path(design.test), design) if design.test else None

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

    def _tracks(self) -> list[Track]:
        has_columns = all(site.paper is not None for site in (*self._sites, self._test_file) if site)
        return [track for track in self.design.tracks if track == "live" or has_columns]

    def _contenders(self, track: Track) -> list[str]:
        alone = [f"{ALONE}{n + 1}" for n in range(self.design.stations or len(self._sites))]
        with_baselines = self.design.baselines and track != "as-published"
        return [*self.design.strategies, *([CENTRAL, TREES, *alone] if with_baselines else [])]

    def _length(self, contender: str) -> int:
        return 1 if contender == TREES else self.design.learning.rounds

    def _prepare(self, track: Track, seed: int) -> Prepared:
        design = self.design
        sites: Sequence[Site] = self._sites
        if design.stations:
            sites = deal(sites[0], design.stations, design.skew, seed)
        return prepare(track, sites, self._test_file, design, seed)

    def _path(self, track: Track, seed: int, contender: str) -> Path:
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
