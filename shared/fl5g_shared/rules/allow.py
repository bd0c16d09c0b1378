"""Allow rules: traffic that looks like an attack and is known not to be one."""

import hashlib
import ipaddress
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from fl5g_shared.cli.config import Duration, Settings, parse_toml, read_text
from fl5g_shared.cli.display import format_time, printable
from fl5g_shared.errors import ConfigError
from fl5g_shared.flows.schema import CLASSES, parse_class
from fl5g_shared.formats import Format
from fl5g_shared.net import parse_subnet
from fl5g_shared.rules.attacks import Attack

LONGEST_RULE = "3650d"
FORMAT = Format[dict[str, Any]]([dict])  # 2 adds `signature`, and changes nothing in older rules

Direction = Literal["source", "victim", "either"]
Address = ipaddress.IPv4Address | ipaddress.IPv6Address


class Rule(Settings, frozen=True, omit_defaults=True):
    """Allows `address` in the role that `direction` names; `peer` narrows it to one other end."""

    address: str
    direction: Direction = "either"
    peer: str | None = None
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] | None = None  # the victim's
    class_name: str | None = msgspec.field(default=None, name="class")
    expires: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    note: str = ""
    signature: Annotated[int, msgspec.Meta(ge=1_550_001, le=1_559_999)] | None = None  # as in alerts

    def __post_init__(self) -> None:
        parse_subnet(self.address)
        if self.peer is not None:
            parse_subnet(self.peer)
        if self.class_name is not None:
            msgspec.structs.force_setattr(self, "class_name", parse_class(self.class_name, CLASSES[1:]))

    @property
    def id(self) -> str:
        """Names what the rule matches, so a rule added again replaces its older self.

        Labels store it, so a key that a rule does not use must not change it.
        """
        matched = (self.address, self.direction, self.peer, self.port, self.class_name)
        named = matched if self.signature is None else (*matched, self.signature)
        return hashlib.sha256(repr(named).encode()).hexdigest()[:8]

    @property
    def covers_all_hosts(self) -> bool:
        """Whether it holds for every source and every victim of IPv4, or of IPv6."""
        return all(parse_subnet(end).prefixlen == 0 for end in (self.address, self.peer) if end)

    def lasting(self, seconds: float, now: float) -> "Rule":
        return msgspec.structs.replace(self, expires=datetime.fromtimestamp(round(now + seconds), UTC))

    def names(self, class_name: str, signature: int) -> bool:
        return self.class_name in (None, class_name) and self.signature in (None, signature)

    def expired(self, now: float) -> bool:
        return self.expires is not None and self.expires.timestamp() <= now

    def covers(self, source: Address | None, victim: Address | None, port: float | None) -> bool:
        """None stands for an address or port that could be any."""
        ends = {"source": [(source, victim)], "victim": [(victim, source)]}
        return self.port in (None, port) and any(
            _holds(self.address, own) and (self.peer is None or _holds(self.peer, other))
            for own, other in ends.get(self.direction, ends["source"] + ends["victim"])
        )


class _File(Settings, frozen=True):
    format: int = FORMAT.version
    allow: tuple[Rule, ...] = ()


def _holds(network: str, address: Address | None) -> bool:
    return address is not None and address in parse_subnet(network)


def new_rule(fields: Mapping[str, object], lasting: str | None, now: float) -> Rule:
    """From what an operator typed: the keys of a rule in a file, and a duration. Raises ConfigError."""
    try:
        rule = msgspec.convert(fields, Rule, strict=False)
    except (ValueError, msgspec.ValidationError) as error:
        raise ConfigError(f"not a rule: {error}") from error
    if not any(rule.names(each.value.class_name, each.value.id) for each in Attack):
        raise ConfigError(f"no {rule.class_name or 'fl5g'} alert has the signature {rule.signature}")
    return rule if lasting is None else rule.lasting(rule_lifetime(lasting), now)


def rule_lifetime(text: str) -> float:
    """The seconds that `--for` gives a rule."""
    try:
        seconds = Duration.parse(text)
    except ValueError as error:
        raise ConfigError(f"--for: {error}") from error
    if not 1 <= seconds <= Duration.parse(LONGEST_RULE):
        raise ConfigError(f"--for must be from 1s to {LONGEST_RULE}")
    return seconds


def describe_rule(rule: Rule) -> str:
    """Everything that a rule matches, and until when."""
    titles = [
        f"{each.value.title} ({each.value.id})"
        for each in Attack
        if rule.names(each.value.class_name, each.value.id)
    ]
    what = "every alert" if len(titles) == len(Attack) else ", ".join(titles) or "no alert of this release"
    hosts = {
        "source": f"from {rule.address} to {rule.peer or 'any host'}",
        "victim": f"from {rule.peer or 'any source'} to {rule.address}",
        "either": f"between {rule.address} and {rule.peer or 'any host'}, either way",
    }[rule.direction]
    port = "any port" if rule.port is None else f"port {rule.port}"
    until = format_time(rule.expires.timestamp()) if rule.expires else "it is removed"
    return f"It silences {what} {hosts}, on {port}, until {until}."


def read_rules(path: Path) -> tuple[Rule, ...]:
    return parse_rules(read_text(path), path)


def parse_rules(text: str, name: object) -> tuple[Rule, ...]:
    values = parse_toml(text, name)
    values = FORMAT.upgrade(values, values.get("format", 1), name)
    try:
        return msgspec.convert(values, _File).allow
    except (ValueError, msgspec.ValidationError) as error:
        raise ConfigError(f"{name}: {printable(str(error).replace('`$.', '`'))}") from error


def export_rules(rules: Sequence[Rule]) -> str:
    lines = [f"format = {FORMAT.version}"]
    for rule in rules:
        lines += ["", "[[allow]]"]
        for key, value in msgspec.to_builtins(rule).items():
            # A JSON string is a TOML string, once what a terminal would act on is escaped too.
            written = msgspec.json.encode(value).decode()
            lines.append(f"{key} = " + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in written))
    return "\n".join(lines) + "\n"


def refuse_all_hosts(rules: Sequence[Rule]) -> None:
    """One central rule must not silence a whole fleet."""
    for rule in rules:
        if rule.covers_all_hosts:
            raise ConfigError(
                f"a central allow rule cannot cover all hosts, as {rule.address} does; name a subnet"
            )
