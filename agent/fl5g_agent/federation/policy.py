"""The central policy at a station: checked as it arrives, and kept for when the coordinator is away."""

import hashlib
import logging
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import msgspec

from fl5g_agent.federation import client
from fl5g_agent.settings import AgentSettings
from fl5g_shared.cli.command import explain
from fl5g_shared.cli.display import Status
from fl5g_shared.errors import ConfigError, Fl5gError, FormatError, StateError
from fl5g_shared.federation import sync
from fl5g_shared.files import WatchedFile
from fl5g_shared.formats import Stored
from fl5g_shared.rules.allow import Rule, parse_rules, refuse_all_hosts
from fl5g_shared.rules.layers import Layer, LayeredRules, central_layer, file_layer

MAX_ERROR = 300
_RELEASE = version("fl5g")

log = logging.getLogger(__name__)


class StoredPolicy(Stored):
    WHAT = "a central policy"
    MAX_BYTES = 2 * sync.MAX_BYTES

    federation: str
    station: str
    policy: sync.Policy | None  # the one in force
    digest: str  # of the last that was sent
    error: str  # why that is not in force
    checked_with: str  # a digest of `policy`, and of the station's own rules at the time


class Central(NamedTuple):
    """A policy as the engine takes it."""

    version: int = 0
    allow: tuple[Rule, ...] = ()
    layers: tuple[Layer, ...] = ()
    refusal: str = ""  # of a later one


def policy_file(state_dir: Path) -> Path:
    return client.kit_file(state_dir).with_name("policy.json")


def state(state_dir: Path, settings: AgentSettings) -> sync.PolicyState:
    """It gives no digest, and so is sent the policy again, if that is lost or must be checked anew."""
    accepts = settings.federation.accept_policy
    try:
        stored = _stored(state_dir)
    except FormatError:
        return sync.PolicyState(accepts=accepts, error="the stored policy is from a newer release")
    except (StateError, OSError):
        return sync.PolicyState(accepts=accepts, error="the stored policy cannot be read")
    if stored is None:
        return sync.PolicyState(accepts=accepts)
    if stored.policy and not accepts:
        drop(state_dir)
        return sync.PolicyState(accepts=False)
    digest = stored.digest if stored.checked_with == _digest(_circumstances(settings), stored.policy) else ""
    return sync.PolicyState(digest, stored.policy.version if stored.policy else 0, accepts, stored.error)


def receive(state_dir: Path, settings: AgentSettings, policy: sync.Policy) -> None:
    """Put it in force, or record why not. Raises OSError or StateError if neither can be stored."""
    if (kit := client.joined(state_dir)) is None:
        return
    try:
        stored = _stored(state_dir)
    except FormatError:
        raise
    except StateError:
        stored = None
    kept, error, circumstances = None, "", _circumstances(settings)
    if settings.federation.accept_policy:
        kept = policy
        if error := _refusal(policy, settings)[:MAX_ERROR]:
            kept = stored.policy if stored else None
            log.error("central policy %d is refused: %s", policy.version, error)
    new = StoredPolicy(kit.federation, kit.name, kept, policy.digest, error, _digest(circumstances, kept))
    new.write(policy_file(state_dir))


def drop(state_dir: Path) -> None:
    policy_file(state_dir).unlink(missing_ok=True)


def in_force(state_dir: Path) -> Central:
    stored = _stored(state_dir)
    central = _parsed(stored.policy) if stored and stored.policy else Central()
    return central._replace(refusal=stored.error if stored else "")


def in_force_or_none(state_dir: Path) -> Central:
    """For commands, which can still show and change the station's own rules."""
    try:
        return in_force(state_dir)
    except (Fl5gError, OSError) as error:
        log.warning("the fleet's rules are left out: %s", explain(error))
        return Central()


class PolicyLoader:
    """Follows the stored policy for a running agent. One that cannot be read leaves the last in force."""

    def __init__(self, state_dir: Path, accepts: bool) -> None:
        self._state_dir, self._accepts = state_dir, accepts
        self._files = WatchedFile(policy_file(state_dir)), WatchedFile(client.kit_file(state_dir))
        self._error: str | None = None
        self.central = Central()
        if not accepts:
            drop(state_dir)

    def reload(self) -> bool:
        """Whether the detection rules have changed."""
        before = self.central
        if self._accepts and sum(file.changed() for file in self._files):
            try:
                self.central, self._error = in_force(self._state_dir), None
            except (Fl5gError, OSError) as error:
                self._error = explain(error)
                log.error("%s", self._error)
        if self.central.version != before.version:
            log.info("central policy: version %s", self.central.version or "none")
        return self.central.layers != before.layers

    def status(self) -> Status:
        central = self.central
        refusal = f"the latest central policy is refused: {central.refusal}" if central.refusal else None
        return {
            "accepts": self._accepts,
            "version": central.version,
            "allow_rules": len(central.allow),
            "detection_rules": sorted({name for layer in central.layers for name in layer.entries}),
            "error": self._error or refusal,
        }


def _stored(state_dir: Path) -> StoredPolicy | None:
    """None also if it was sent to another station, or by another federation."""
    try:
        stored = StoredPolicy.read(policy_file(state_dir))
    except FileNotFoundError:
        return None
    kit = client.joined(state_dir)
    return stored if kit and (kit.federation, kit.name) == (stored.federation, stored.station) else None


def _parsed(policy: sync.Policy) -> Central:
    allow = parse_rules(policy.allow, "the fleet's allow rules")
    refuse_all_hosts(allow)
    layers = tuple(central_layer(text, "the fleet's rules") for text in policy.rules)
    return Central(policy.version, allow, layers)


def _refusal(policy: sync.Policy, settings: AgentSettings) -> str:
    """It goes to the coordinator, so it quotes nothing from the station's own file."""
    try:
        layers = _parsed(policy).layers
        LayeredRules(layers, settings.incidents)
    except Fl5gError as error:
        return str(error)
    if not settings.incidents.rules:
        return ""
    try:
        own = file_layer(settings.incidents.rules)
        LayeredRules([own], settings.incidents)
        LayeredRules([*layers, own], settings.incidents)
    except (ConfigError, FormatError) as error:
        log.error("with central policy %d: %s", policy.version, error)
        return "the station's own rules do not load on top of it; the agent's log says why"
    return ""


def _digest(circumstances: str, policy: sync.Policy | None) -> str:
    return hashlib.sha256(msgspec.json.encode((circumstances, policy))).hexdigest()


def _circumstances(settings: AgentSettings) -> str:
    """All at the station that decides whether a policy is taken."""
    changed = None
    if path := settings.incidents.rules:
        with suppress(OSError):  # `_refusal` reports it
            changed = path.stat().st_ctime_ns, path.stat().st_size
    return repr((settings.federation.accept_policy, settings.incidents, changed, _RELEASE))
