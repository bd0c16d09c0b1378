"""The central policy: allow rules, detection rules, groups and versions, and which stations have it."""

from typing import Annotated

import msgspec
from msgspec import Meta, field

from fl5g_coordinator.console.pages.stations import stations
from fl5g_coordinator.console.visit import Change, Fields, Page, Read, Values, Visit
from fl5g_coordinator.fleet.policy import EMPTY, PolicyStore, Scope, Version
from fl5g_shared.errors import ConfigError, StateError
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.rules.allow import new_rule

SHOWN_RULES = 100


class Shown(Fields, frozen=True):
    group: str | None = None
    version: int | None = None
    offset: Annotated[int, Meta(ge=0)] = 0  # among the allow rules


class Edit(Fields, frozen=True):
    group: str | None = None
    based_on: int | None = None


class NewAllowRule(Edit, frozen=True, kw_only=True):
    address: str
    direction: str = "either"
    peer: str | None = None
    port: int | None = None
    class_name: str | None = field(default=None, name="class")
    signature: int | None = None
    note: str = ""
    lasting: str | None = field(default=None, name="for")


class AllowRuleId(Edit, frozen=True, kw_only=True):
    id: str


class DetectionRules(Edit, frozen=True):
    rules: str = ""


class Group(Fields, frozen=True):
    group: str
    based_on: int | None = None


class Members(Group, frozen=True):
    stations: str | list[str] = ""

    def names(self) -> list[str]:
        return self.stations.replace(",", " ").split() if isinstance(self.stations, str) else self.stations


class Rollback(Fields, frozen=True):
    version: int | None = None
    based_on: int | None = None


def policy(visit: Visit) -> Values:
    store, number = _store(visit), visit.fields(Shown).version
    version = store.current() if number is None else store.version(number)
    return {
        **msgspec.structs.asdict(version),
        "fleet": _describe(version.fleet),
        "groups": {name: _describe(scope) for name, scope in version.groups.items()},
        "history": store.history(),
        "stations": _delivery(visit, store.newest()),
    }


def page(visit: Visit) -> Values:
    """A damaged version is shown as such, beside the earlier ones that it can be rolled back to."""
    store, shown = _store(visit), visit.fields(Shown)
    newest, damage = store.newest(), ""
    try:
        version = store.current() if shown.version is None else store.version(shown.version)
    except StateError as error:
        version, damage = Version(shown.version or newest, 0, "", "", EMPTY, {}), str(error)
    scope = version.scope(shown.group)
    return {
        "version": version,
        "newest": newest,
        "damage": damage,
        "shown": shown,
        "scope": scope,
        "allow": scope.allow[shown.offset : shown.offset + SHOWN_RULES],
        "limit": SHOWN_RULES,
        "history": store.history(),
        "delivery": _delivery(visit, newest),
        "classes": CLASSES[1:],
    }


def add_allow(visit: Visit) -> Values:
    given = visit.fields(NewAllowRule)
    typed = {
        key: value.strip() if isinstance(value, str) else value
        for key, value in msgspec.to_builtins(given).items()
        if key not in ("group", "based_on", "for")
    }
    rule = new_rule(typed, given.lasting, visit.now)
    version = _store(visit).add_allow(visit.caller.name, [rule], given.group, given.based_on)
    return _result(version) | {"id": rule.id}


def remove_allow(visit: Visit) -> Values:
    given = visit.fields(AllowRuleId)
    return _result(_store(visit).remove_allow(visit.caller.name, given.id, given.group, given.based_on))


def set_rules(visit: Visit) -> Values:
    given = visit.fields(DetectionRules)
    if not isinstance(visit.given.get("rules"), str):
        raise ConfigError("give `rules`; an empty text clears them")
    return _result(_store(visit).set_rules(visit.caller.name, given.rules, given.group, given.based_on))


def add_to_group(visit: Visit) -> Values:
    given = visit.fields(Members)
    return _result(_store(visit).add_to_group(visit.caller.name, given.group, given.names(), given.based_on))


def remove_from_group(visit: Visit) -> Values:
    given, who = visit.fields(Members), visit.caller.name
    if not given.names():
        raise ConfigError("name the stations to take out")
    return _result(_store(visit).remove_from_group(who, given.group, given.names(), given.based_on))


def delete_group(visit: Visit) -> Values:
    given = visit.fields(Group)
    return _result(_store(visit).remove_group(visit.caller.name, given.group, given.based_on))


def rollback(visit: Visit) -> Values:
    given = visit.fields(Rollback)
    return _result(_store(visit).rollback(visit.caller.name, given.version, given.based_on))


def _delivery(visit: Visit, newest: int) -> list[Values]:
    """Where each station stands, as it last said."""
    rows = []
    for station in stations(visit):
        if (told := station["policy"]) is None:
            state = "unknown"
        elif not told.accepts:
            state = "refuses"
        else:
            state = "failed" if told.error else "current" if told.version == newest else "behind"
        said = {"version": told.version if told else 0, "error": (told and told.error) or None}
        rows.append({"name": station["name"], "online": station["online"], "state": state, **said})
    return rows


def _describe(scope: Scope) -> Values:
    allow = [
        {"id": rule.id, "direction": rule.direction, **msgspec.to_builtins(rule)} for rule in scope.allow
    ]
    return msgspec.structs.asdict(scope) | {"allow": allow}


def _result(version: Version) -> Values:
    return {"version": version.version}


def _store(visit: Visit) -> PolicyStore:
    return visit.coordinator.fleet.policy


_SCOPE = "/policy?group={group}"
ROUTES: list[Page | Read | Change] = [
    Page("/policy", "policy", page),
    Read("/policy", policy),
    Change("/policy/allow/add", add_allow, _SCOPE),
    Change("/policy/allow/remove", remove_allow, _SCOPE),
    Change("/policy/rules", set_rules, _SCOPE),
    Change("/policy/group/add", add_to_group, _SCOPE),
    Change("/policy/group/remove", remove_from_group, _SCOPE),
    Change("/policy/group/delete", delete_group, "/policy"),
    Change("/policy/rollback", rollback, "/policy"),
]
