"""A study's input: identifying files, reading them as stations, and splitting each station's rows."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from fl5g_lab.labelled import live_rows, paper_rows
from fl5g_lab.paper import PaperRows
from fl5g_lab.study.design import StudyConfig
from fl5g_shared.errors import InputError
from fl5g_shared.flows.batch import Flows
from fl5g_shared.flows.label_map import LabelMap
from fl5g_shared.flows.memory import InMemory, Input
from fl5g_shared.flows.reader import read_flows

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.15  # of the rest
INDEX_NAMES = ("", "Unnamed: 0")
COMBINED_ROWS, STATION_1_ROWS = 1_215_890, 728_316
OFFICIAL_FILES = {
    "07531b251f3f35be70bf1d3dcca2e27274bd1b267c5a057c0fcea18668b9293d": "Combined.zip",
    "e093e8f62842379743d040b5fbf7c7bc30db08e8464e8d1388f2f2a799dabc0b": "Goldeneye1.csv",
    "7660b7b87e9ff95af4218b779c88036612ee025759cb13f200bd89f8bc1fa9e6": "ICMPFlood1.csv",
    "3531a7aed3a263a1a8ff34ecdfe2218ead6db2ad4d56c36a53fb82f4976dd2d6": "SSH1.csv",
    "8f841f07491cbf5363a73753e7c942e07e0129686276a6fbb1a103a07b9739b5": "SYNFlood1.csv",
    "cdb6b51eaad6284ef950d3e7721dde9f21b0228f9cf9210a45ed73eb978e7b32": "SYNScan1.csv",
    "f04729e388275d77b4aa2e916733d02e4a5d946cf60cd6fd19bddc6c6e5215f5": "Slowloris1.csv",
    "d703ee3ee5c707c786b65dd11259de25ff962b89fefff3745b08f0bdf4e4e36a": "TCPConnect1.csv",
    "18082b7ae8d4b653f2aa4e06eaf9c95cf48b5734749901cd0c83decae3b3377f": "Torshammer1.csv",
    "ae13e398acc735e081ab1d1e5953cd806392c6d6305b4d93263f2d02a35bf68d": "UDPFlood1.csv",
    "8bc5d91d995013c1ef305fa2e761ca16c7b2520e12edd331c9d26700f8ab803b": "UDPScan1.csv",
    "9ca771f50464352ccb26a0960a759223f5f6c78da92115f7f11d47e3fed6142d": "Goldeneye2.csv",
    "82f0da146d9416956c2dd9f8209dba39477bee955d2a1b63d6878a3342cc1e9f": "ICMPFlood2.csv",
    "d1eb15b0b26f3deac4f0d1cf1163a073049c54374bd82342c2e73d45748dade8": "SSH2.csv",
    "14571da7fb49603b3bf981bf1fa5132a69625352ca72ff9081bcf9f6000c2aa5": "SYNFlood2.csv",
    "cb857da5662a8aeb26a9a218dd3d18f34ad6beebd99dc1b363657335547966eb": "SYNScan2.csv",
    "bf55e1f7ff74701397547b700a8a27935ece31ffb54d3beb1b25aa7bb4aadf01": "Slowloris2.csv",
    "638df746989af267eb9e4d18437f98f7e677371c220dea3aaead99664c832ec8": "TCPConnect2.csv",
    "16b638416a9fe71933e983cbfe374a6d8a44789d042ca042321f3f39e2d2abb6": "Torshammer2.csv",
    "6b0b6d7471c558eaba05c1b9e1f8867462314aae3b6e296f570e378e1351eb93": "UDPFlood2.csv",
    "16b6fcd0d449949c9ef21356f7bc596770322f2112ed619d2a7c5a83db05330c": "UDPScan2.csv",
    "37287d5188006135d9575687439e47148c5b7adb1a139bd7cd37acc11cec1b9d": "BTS1_BTS2_fields_preserved.csv",
    "01c0ace5ab274e3107b00acc56e9dde2538d16d3353b5992be7ffdce1c09705e": "BTS_1.csv",
    "b9098dac17db53a33364050a2d69fcf9ef9130f9a0522ca26ddc81be71a865a7": "BTS_2.csv",
    "fa36f80859585f474504ca69eb951a079b35145537976c86b00aae3aab46ee59": "Combined.csv",
    "7c238e2d5dabbc1afcd01c50db91372d6f6808f7572bb92baeb2df03a18af90c": "Encoded.csv",
}

log = logging.getLogger(__name__)


class Identity(Struct, frozen=True):
    name: str
    sha256: str
    official: str | None  # its name in the 5G-NIDD release, if it is one of those files


def identify(path: Input) -> Identity:
    if isinstance(path, InMemory):
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, path.table.schema) as writer:
            writer.write_table(path.table)
        return Identity(path.name, hashlib.sha256(stream.getvalue()).hexdigest(), None)
    with Path(path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return Identity(Path(path).name, digest, OFFICIAL_FILES.get(digest))


@dataclass(frozen=True, eq=False)
class StationData:
    """Labelled rows as released. Which of them are for testing does not depend on the seed."""

    flows: Flows
    paper: PaperRows | None  # None if the file lacks the paper profile's columns
    test: NDArray[np.bool_]

    @classmethod
    def of(cls, flows: Flows, paper: PaperRows | None) -> Self:
        return cls(flows, paper, stratified(flows.label, TEST_SHARE, np.random.default_rng(0)))

    def take(self, rows: NDArray[Any]) -> Self:
        paper = None if self.paper is None else self.paper.take(rows)
        return type(self)(self.flows.take(rows) if paper is None else paper.flows, paper, self.test[rows])

    def parts(self, seed: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_], NDArray[np.bool_]]:
        """Masks of the training, validation and test rows."""
        validation = np.zeros_like(self.test)
        rng = np.random.default_rng([seed, 1])
        validation[~self.test] = stratified(self.flows.label[~self.test], VALIDATION_SHARE, rng)
        return ~(validation | self.test), validation, self.test


def stratified(labels: NDArray[Any], share: float, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Mark this share of each class, at random."""
    marked = np.zeros(len(labels), np.bool_)
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        marked[rows[: round(share * len(rows))]] = True
    return marked


def read_station(path: Input, config: StudyConfig) -> StationData:
    labels = LabelMap.load(config.label_map)
    if config.profiles != ("live",):
        try:
            paper = paper_rows([path], labels=labels)
            return StationData.of(paper.flows, paper)
        except InputError as error:
            if config.profiles[0] != "live" or "as-published" in config.profiles:
                raise
            flows = live_rows([path], correct=False, labels=labels).flows
            log.warning("the paper profile is left out: %s", str(error).partition(". ")[0])
            return StationData.of(flows, None)
    return StationData.of(live_rows([path], correct=False, labels=labels).flows, None)


def read_stations(config: StudyConfig) -> list[StationData]:
    """A station for each file, or the two of Combined.csv, or a single one for `partition`."""
    stations = [read_station(name, config) for name in config.files]
    if len(stations) > 1 or config.stations:
        return stations
    whole = stations[0]
    first = np.arange(len(whole.flows)) < _second_station(config.files[0], len(whole.flows))
    return [StationData.of(part.flows, part.paper) for part in (whole.take(first), whole.take(~first))]


def partition(whole: StationData, stations: int, skew: float | None, seed: int) -> list[StationData]:
    """Share out each class evenly, or in shares drawn from Dirichlet(skew)."""
    rng = np.random.default_rng([seed, 2])
    owner = np.empty(len(whole.flows), np.intp)
    for label in np.unique(whole.flows.label):
        rows = rng.permutation(np.flatnonzero(whole.flows.label == label))
        shares = np.full(stations, 1 / stations) if skew is None else rng.dirichlet([skew] * stations)
        owner[rows] = np.searchsorted(shares.cumsum()[:-1], (np.arange(len(rows)) + 0.5) / len(rows))
    return [whole.take(owner == station) for station in range(stations)]


def _second_station(path: Input, rows: int) -> int:
    """The row at which station 2 begins: where Combined.csv's index starts again."""
    if rows == COMBINED_ROWS:
        return STATION_1_ROWS
    for name in INDEX_NAMES:
        try:
            extras = [reading.extra for reading in read_flows(path, {name: pa.float64()})]
        except InputError:  # the file has been read once already, so all that it can lack is this column
            continue
        index = np.concatenate([extra[name].to_numpy() for extra in extras if extra is not None])
        restarts = np.flatnonzero(np.diff(index) < 0)
        if len(restarts) == 1 and len(index) == rows:
            return int(restarts[0]) + 1
    raise InputError(
        f"{path} does not hold two stations as Combined.csv does. Give a file for each station, "
        "or split this one with --stations N"
    )
