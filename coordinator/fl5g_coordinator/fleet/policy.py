"""The central policy: allow rules and detection rules for every station, or for a named group.

Each version is one file, STATE/policy/NUMBER.json, which never changes. The highest number is in force.
"""

import hashlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fl5g_coordinator import audit
from fl5g_shared.cli.command import explain
from fl5g_shared.cli.config import Name, checked_name
from fl5g_shared.errors import ConfigError, FormatError, StateError
from fl5g_shared.federation import sync
from fl5g_shared.files import locked
from fl5g_shared.formats import Stored
from fl5g_shared.rules.allow import Rule, export_rules, refuse_all_hosts
from fl5g_shared.rules.language import Limits
from fl5g_shared.rules.layers import LayeredRules, central_layer

FOLDER = "policy"
MAX_POLICY_BYTES = sync.MAX_BYTES // 4
KEPT_VERSIONS = 50
MAX_GROUPS, MAX_COMBINATIONS = 100, 250
MAX_SUMMARY = 300

_FILE_NAME = re.compile(r"([1-9][0-9]{0,14})\.json")


class Conflict(ConfigError):
    """Another change came after the version that an edit was based on."""


class Scope(msgspec.Struct, frozen=True):
    """The rules for every station, or a group with its rules. No key has a default, so a lost one shows."""

    allow: tuple[Rule, ...]
    rules: str  # TOML, as it was written
    stations: tuple[Name, ...]  # a group's


EMPTY = Scope((), "", ())


class Change(Stored):
    WHAT = "a version of the policy"
    MAX_BYTES = 2 * MAX_POLICY_BYTES

    version: int
    time: float
    author: str
    summary: str


class Version(Change):
    fleet: Scope
    groups: dict[Name, Scope]

    def scope(self, group: str | None) -> Scope:
        if group is None:
            return self.fleet
        if group not in self.groups:
            raise ConfigError(f"there is no group {group!r}; groups: {', '.join(self.groups) or 'none'}")
        return self.groups[group]

    def memberships(self) -> dict[str, tuple[str, ...]]:
        """The groups of each station that has any, in the order in which their rules apply."""
        found: dict[str, tuple[str, ...]] = defaultdict(tuple)
        for name in sorted(self.groups):
            for station in self.groups[name].stations:
                found[station] += (name,)
        return dict(found)

    def policy(self, groups: Collection[str]) -> sync.Policy:
        scopes = [self.fleet, *(self.groups[name] for name in groups)]
        allowed = list(dict.fromkeys(rule for scope in scopes for rule in scope.allow))
        allow = export_rules(allowed) if allowed else ""
        rules = tuple(scope.rules for scope in scopes if scope.rules)
        digest = hashlib.sha256(msgspec.json.encode((self.version, allow, rules))).hexdigest()
        return sync.Policy(self.version, digest, allow, rules)


class PolicyStore:
    """Any number of threads and processes may use one folder.

    A change returns the version then in force, which is the old one if it changed nothing. It raises
    ConfigError if it is refused: Conflict, if `based_on` is not the version in force. A `group` of None
    means every station. Whatever needs a damaged version raises StateError.
    """

    def __init__(self, state_dir: Path) -> None:
        self._state_dir, self._folder = state_dir, state_dir / FOLDER
        self._cached: tuple[object, _Served | str] = None, ""

    def for_station(self, name: str) -> sync.Policy:
        """Raises StateError if the policy cannot be read. Send none then, so that stations keep theirs."""
        return self._served().for_station(name)

    def current(self) -> Version:
        """Version 0, which is empty, until the first change. Do not change what it returns."""
        return self._served().version

    def newest(self) -> int:
        """The number of the version in force, even if that is damaged."""
        return max(self._numbers(), default=0)

    def version(self, number: int) -> Version:
        if number == 0:
            return Version(0, 0, "", "no policy", EMPTY, {})
        if number not in (kept := self._numbers()):
            known = f"versions {kept[0]} to {kept[-1]} are kept" if kept else "none has been set"
            raise ConfigError(f"there is no policy version {number}; {known}")
        return Version.read(self._path(number))

    def history(self) -> list[Change]:
        """The kept versions, newest first."""
        changes = []
        for number in reversed(self._numbers()):
            try:
                with suppress(FileNotFoundError):  # a change has just pushed it out
                    changes.append(Change.read(self._path(number)))
            except StateError as error:
                changes.append(Change(number, 0, "", f"cannot be read: {error}"))
        return changes

    def add_allow(
        self, who: str, rules: Sequence[Rule], group: str | None = None, based_on: int | None = None
    ) -> Version:
        """A rule replaces an older one with its id."""

        def edit(scope: Scope) -> Scope:
            return replace(scope, allow=tuple({rule.id: rule for rule in (*scope.allow, *rules)}.values()))

        what = f"{rules[0].id} ({rules[0].direction} {rules[0].address})" if len(rules) == 1 else ""
        return self._edit(who, "allow add", what or f"{len(rules)} rules", group, based_on, edit)

    def remove_allow(
        self, who: str, rule_id: str, group: str | None = None, based_on: int | None = None
    ) -> Version:
        def edit(scope: Scope) -> Scope:
            if all(rule.id != rule_id for rule in scope.allow):
                raise ConfigError(f"there is no allow rule {rule_id!r} for {audience(group)}")
            return replace(scope, allow=tuple(rule for rule in scope.allow if rule.id != rule_id))

        return self._edit(who, "allow remove", rule_id, group, based_on, edit)

    def set_rules(
        self, who: str, text: str, group: str | None = None, based_on: int | None = None
    ) -> Version:
        """Replace the detection rules with this TOML. Blank text clears them."""
        text = text.replace("\r\n", "\n") if text.strip() else ""
        names = ", ".join(central_layer(text, _layer_name(group)).entries)
        action = "rules set" if text else "rules clear"
        return self._edit(who, action, names, group, based_on, lambda scope: replace(scope, rules=text))

    def add_to_group(
        self, who: str, group: str, stations: Sequence[str] = (), based_on: int | None = None
    ) -> Version:
        """Make the group if need be. A station need not be enrolled yet."""
        names = set(map(checked_name, stations))
        with self._changing(based_on):
            old = self.current()
            scope = old.groups.get(checked_name(group), EMPTY)
            groups = old.groups | {group: replace(scope, stations=tuple(sorted(names.union(scope.stations))))}
            return self._commit(who, "group add", " ".join([group, *stations]), old.fleet, groups, old)

    def remove_from_group(
        self, who: str, group: str, stations: Sequence[str], based_on: int | None = None
    ) -> Version:
        def edit(scope: Scope) -> Scope:
            if absent := set(stations).difference(scope.stations):
                raise ConfigError(f"{min(absent)!r} is not in group {group}")
            return replace(scope, stations=tuple(sorted(set(scope.stations).difference(stations))))

        return self._edit(who, "group remove", " ".join(stations), group, based_on, edit)

    def remove_group(self, who: str, group: str, based_on: int | None = None) -> Version:
        """Its rules go with it."""
        with self._changing(based_on):
            (old := self.current()).scope(group)
            groups = {name: scope for name, scope in old.groups.items() if name != group}
            return self._commit(who, "group remove", group, old.fleet, groups, old)

    def rollback(self, who: str, number: int | None = None, based_on: int | None = None) -> Version:
        """Repeat a kept version, by default the last but one, as a new one. The last may be damaged."""
        with self._changing(based_on):
            if not (newest := self.newest()):
                raise ConfigError("no policy has been set, so there is nothing to roll back")
            wanted, old = self.version(newest - 1 if number is None else number), None
            try:
                old = self.version(newest)
            except FormatError:
                raise
            except StateError:
                pass
            detail = f"to version {wanted.version}"
            return self._commit(who, "policy rollback", detail, wanted.fleet, wanted.groups, old)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """No version comes or goes meanwhile."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        with locked(self._folder):
            yield

    @contextmanager
    def _changing(self, based_on: int | None) -> Iterator[None]:
        with self.locked():
            if based_on not in (None, newest := self.newest()):
                raise Conflict(
                    f"the policy is now at version {newest}, not {based_on}; nothing was changed."
                    " Look at what is new, and make the change again"
                )
            yield

    def _edit(
        self,
        who: str,
        action: str,
        what: str,
        group: str | None,
        based_on: int | None,
        edit: Callable[[Scope], Scope],
    ) -> Version:
        with self._changing(based_on):
            old = self.current()
            scope = edit(old.scope(group))
            fleet, groups = (scope, old.groups) if group is None else (old.fleet, old.groups | {group: scope})
            return self._commit(
                who, action, f"for {audience(group)}: {what}".removesuffix(": "), fleet, groups, old
            )

    def _commit(
        self, who: str, action: str, detail: str, fleet: Scope, groups: dict[str, Scope], old: Version | None
    ) -> Version:
        if old and (old.fleet, old.groups) == (fleet, groups):
            return old
        summary = f"{action} {detail}"[:MAX_SUMMARY]
        new = Version(self.newest() + 1, time.time(), who, summary, fleet, dict(sorted(groups.items())))
        _check(new, old)
        # The entry comes first, so that no change can be missing from the log.
        audit.record(self._state_dir, who, action, f"version {new.version}, {detail}")
        new.write(self._path(new.version))
        for number in self._numbers()[:-KEPT_VERSIONS]:
            self._path(number).unlink()
        return new

    def _served(self) -> "_Served":
        try:
            number = self.newest()
            found = self._path(number).stat() if number else None
            stamp = number, found and (found.st_ino, found.st_ctime_ns, found.st_size)
            seen, served = self._cached
            if seen != stamp:
                try:
                    served = _Served(self.version(number))
                except FormatError as error:
                    served = str(error)
                except StateError as error:
                    served = f"{error}; stations keep their policy until `fl5g-coordinator policy rollback`"
                self._cached = stamp, served
        except OSError as error:
            raise StateError(f"the policy cannot be read: {explain(error)}") from error
        if isinstance(served, str):
            raise StateError(served)
        return served

    def _numbers(self) -> list[int]:
        try:
            names = os.listdir(self._folder)  # noqa: PTH208  (at every request)
        except FileNotFoundError:
            return []
        return sorted(int(found[1]) for found in map(_FILE_NAME.fullmatch, names) if found)

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.json"


class _Served:
    """A version, and the policies made from it so far: one for each combination of groups."""

    def __init__(self, version: Version) -> None:
        self.version, self._memberships = version, version.memberships()
        self._policies: dict[tuple[str, ...], sync.Policy] = {}

    def for_station(self, name: str) -> sync.Policy:
        if (groups := self._memberships.get(name, ())) not in self._policies:
            self._policies[groups] = self.version.policy(groups)
        return self._policies[groups]


def audience(group: str | None) -> str:
    return "every station" if group is None else f"group {group}"


def _layer_name(group: str | None) -> str:
    return f"the rules for {audience(group)}"


def _check(new: Version, old: Version | None) -> None:
    if len(new.groups) > MAX_GROUPS:
        raise ConfigError(f"there can be {MAX_GROUPS} groups at most")
    if max(len(new.encode()), len(msgspec.json.encode(new.policy(new.groups)))) > MAX_POLICY_BYTES:
        raise ConfigError(f"the policy would be over the limit of {MAX_POLICY_BYTES >> 20} MiB")
    for scope in new.fleet, *new.groups.values():
        refuse_all_hosts(scope.allow)
    if len(set(new.memberships().values())) > MAX_COMBINATIONS:
        raise ConfigError(f"stations can be in {MAX_COMBINATIONS} different combinations of groups at most")
    checked = _layerings(old) if old else {}
    for texts, groups in _layerings(new).items():
        if texts not in checked:
            layers = [central_layer(new.scope(group).rules, _layer_name(group)) for group in (None, *groups)]
            try:
                LayeredRules(layers, Limits())
            except ConfigError as error:
                together = f" (at a station in {' and '.join(groups)})" if groups[1:] else ""
                raise ConfigError(f"{error}{together}") from error


def _layerings(version: Version) -> dict[tuple[str, ...], tuple[str, ...]]:
    """The detection rules of a station in no group, in each group alone, and in each combination in use."""
    found: dict[tuple[str, ...], tuple[str, ...]] = {}
    for groups in (), *((name,) for name in version.groups), *version.memberships().values():
        groups = tuple(name for name in groups if version.groups[name].rules)
        found.setdefault((version.fleet.rules, *(version.groups[name].rules for name in groups)), groups)
    return found
