"""Allow rules: traffic that looks like an attack and is known not to be one. Kept in STATE/allow.toml."""

import hashlib
import ipaddress
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from fl5g_shared.cli.config import MAX_TOML_BYTES, Settings, read_toml
from fl5g_shared.errors import ConfigError
from fl5g_shared.files import locked, write_atomically
from fl5g_shared.flows.schema import CLASSES, parse_class
from fl5g_shared.formats import Format
from fl5g_shared.net import parse_subnet
from fl5g_shared.service import state

FILE_NAME = "allow.toml"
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


def rule_for(eve_record: Mapping[str, Any]) -> Rule | None:
    """The narrowest rule that would have silenced an alert; None for an alert without addresses."""
    if "dest_ip" not in eve_record:
        return None
    metadata = eve_record["alert"]["metadata"]
    (victim,) = metadata.get("victim_network", [eve_record["dest_ip"]])
    peer = eve_record.get("src_ip") if len(metadata.get("top_sources", ())) == 1 else None
    note = f"incident {metadata['incident_id'][0]} was dismissed"
    port, signature = eve_record.get("dest_port"), eve_record["alert"]["signature_id"]
    (class_name,) = metadata["class"]  # for one of the operator's own, the signature says enough
    return Rule(
        victim,
        "victim",
        peer,
        port,
        class_name if class_name in CLASSES else None,
        note=note,
        signature=signature,
    )


def read_rules(path: Path) -> tuple[Rule, ...]:
    values = read_toml(path)
    values = FORMAT.upgrade(values, values.get("format", 1), path)
    try:
        return msgspec.convert(values, _File).allow
    except (ValueError, msgspec.ValidationError) as error:
        raise ConfigError(f"{path}: {str(error).replace('`$.', '`')}") from error


def load_rules(state_dir: Path) -> tuple[Rule, ...]:
    path = state_dir / FILE_NAME
    return read_rules(path) if path.exists() else ()


def export_rules(rules: Sequence[Rule]) -> str:
    lines = [f"format = {FORMAT.version}"]
    for rule in rules:
        lines += ["", "[[allow]]"]
        for key, value in msgspec.to_builtins(rule).items():
            # A JSON string is a TOML string, once what a terminal would act on is escaped too.
            written = msgspec.json.encode(value).decode()
            lines.append(f"{key} = " + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in written))
    return "\n".join(lines) + "\n"


def add_rules(state_dir: Path, rules: Sequence[Rule]) -> None:
    with _editing(state_dir) as stored:
        stored.update({rule.id: rule for rule in rules})


def remove_rule(state_dir: Path, rule_id: str) -> bool:
    """Whether there was such a rule."""
    with _editing(state_dir) as stored:
        return stored.pop(rule_id, None) is not None


@contextmanager
def _editing(state_dir: Path) -> Iterator[dict[str, Rule]]:
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    with state.as_owner(state_dir), locked(state_dir):
        rules = {rule.id: rule for rule in load_rules(state_dir)}
        yield rules
        path, content = state_dir / FILE_NAME, export_rules(list(rules.values())).encode()
        if len(content) > MAX_TOML_BYTES:
            raise ConfigError(
                f"{path} would be over the limit of {MAX_TOML_BYTES >> 20} MiB; nothing changed"
            )
        write_atomically(path, content)
