"""The coordinator's configuration file. `fl5g compare` runs on the same `[learning]` defaults."""

import ipaddress
import re
import ssl
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, json

from fl5g_shared.cli.config import Duration, Settings
from fl5g_shared.errors import ConfigError
from fl5g_shared.federation.plan import Share, TrainingPlan
from fl5g_shared.net import Address, metrics_address

STRATEGIES = ("fedavg", "fedprox", "fedadam", "fedadagrad", "fedyogi", "median", "trimmed-mean")
STRATEGY_CHOICES = f"{', '.join(STRATEGIES)}, or your own as module:Class"
CHECK_SECONDS = 20  # a reload waits for it, and systemd's watchdog allows 30
MIN_DEADLINE = 5
DEFAULT_CONSOLE = "127.0.0.1:9467"

_Count = Annotated[int, Meta(ge=1)]
_Rate = Annotated[float, Meta(gt=0, le=10)]
_Momentum = Annotated[float, Meta(ge=0, lt=1)]


class FedProx(Settings, frozen=True):
    proximal_mu: Annotated[float, Meta(ge=0, le=1000)] = 0.0001


class FedAdam(Settings, frozen=True):
    eta: _Rate = 0.2
    beta_1: _Momentum = 0.1
    beta_2: _Momentum = 0.9
    tau: _Rate = 0.1


class FedAdagrad(Settings, frozen=True):
    eta: _Rate = 0.25
    tau: _Rate = 0.2


class FedYogi(FedAdam, frozen=True):
    eta: _Rate = 0.25
    tau: _Rate = 0.2


class LearningSettings(Settings, frozen=True):
    strategy: str = "fedavg"
    rounds: _Count = 10  # in one run, at most
    min_rounds: _Count = 3
    patience: _Count = 2  # rounds without gain that end a run
    quorum: _Count = 1
    safeguards: bool = True  # drop oversized and harmful updates, bound shares, let stations refuse
    decay: Annotated[float, Meta(gt=0, le=1)] = 0.75  # of the stations' learning rate, from round to round
    whiten: bool = True  # the stations descend in whitened coordinates
    dropout: Share = 0.0  # of the features' values, in a run's first round: these are set to their mean
    steering: Annotated[float, Meta(ge=0, le=1)] = 0.0  # the strength of SCAFFOLD's shifts
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    local: TrainingPlan = TrainingPlan()
    fedprox: FedProx = FedProx()
    fedadam: FedAdam = FedAdam()
    fedadagrad: FedAdagrad = FedAdagrad()
    fedyogi: FedYogi = FedYogi()
    arguments: dict[str, dict[str, Any]] = {}  # noqa: RUF012  (of users' own strategies, by import path)

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES and not is_own(self.strategy):
            raise ValueError(f"the strategy {self.strategy!r} is not one of {STRATEGY_CHOICES}")
        if wrong := [name for name in self.arguments if not is_own(name)]:
            raise ValueError(f"`arguments` has {wrong[0]!r}, which is not of the form module:Class")


class CoordinatorSettings(Settings, frozen=True):
    interval: Duration = Duration(15 * 60)
    deadline: Duration = Duration(120)
    listen: str = ""
    metrics: str = "127.0.0.1:9466"
    console: str = DEFAULT_CONSOLE
    console_certificate: Path | None = None
    console_key: Path | None = None
    learning: LearningSettings = LearningSettings()

    def __post_init__(self) -> None:
        metrics_address(self.metrics)
        if self.deadline < MIN_DEADLINE:
            raise ValueError(
                f"`deadline` must be at least {MIN_DEADLINE}s: stations ask for messages every 3 s"
            )
        if self.listen:
            Address.parse(self.listen)
        if self.console_key and not self.console_certificate:
            raise ValueError("`console_key` needs `console_certificate`")
        if self.console:
            self.require_console_tls(self.console_address())

    def console_address(self) -> Address:
        try:
            host, port = Address.parse(self.console, bind=True)
        except ValueError as error:
            raise ValueError(f"`console` must be HOST:PORT or empty: {error}") from None
        return Address({"*": "0.0.0.0", "localhost": "127.0.0.1"}.get(host, host), port)

    def require_console_tls(self, address: Address) -> None:
        if not (self.console_certificate or _is_loopback(address.host)):
            raise ConfigError(
                f"the console at {address} is off loopback, so it needs TLS: "
                "set `console_certificate` and `console_key` in the configuration file"
            )


def is_own(strategy: str) -> bool:
    """Whether it is the import path of a user's own."""
    return re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", strategy) is not None


def check_strategy(learning: LearningSettings) -> None:
    """Raise ConfigError unless it can be made. A new process tries, as the ServerApp will be one."""
    if not is_own(learning.strategy):
        return
    command = [sys.executable, "-P", "-m", "fl5g_coordinator.training.own_strategy"]
    try:
        tried = subprocess.run(
            command, input=json.encode(learning), capture_output=True, timeout=CHECK_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ConfigError(f"the strategy {learning.strategy} took over {CHECK_SECONDS} s to load") from None
    if tried.returncode:
        cause = tried.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        hint = ". Install it beside fl5g, or name its folder in PYTHONPATH" * ("ModuleNotFoundError" in cause)
        raise ConfigError(
            cause + hint or f"the strategy {learning.strategy} ended the process that loaded it"
        )


def check_certificate(certificate: Path, key: Path | None) -> None:
    """Raise ConfigError unless a TLS server can use the two files."""
    try:
        for path in (certificate, key or certificate):
            path.open("rb").close()
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise ConfigError(
            f"`console_certificate` ({certificate}) and `console_key` ({key or 'not set'}) must be a "
            "certificate and its key, as PEM with no passphrase"
        ) from error
    except OSError as error:
        raise ConfigError(f"the console's certificate or key, {error.filename}: {error.strerror}") from error


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
