"""The station's own allow rules, kept in STATE/allow.toml."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fl5g_shared.cli.config import MAX_TOML_BYTES
from fl5g_shared.errors import ConfigError
from fl5g_shared.files import locked, write_atomically
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.rules.allow import Rule, export_rules, read_rules
from fl5g_shared.service import state

FILE_NAME = "allow.toml"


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


def load_rules(state_dir: Path) -> tuple[Rule, ...]:
    path = state_dir / FILE_NAME
    return read_rules(path) if path.exists() else ()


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
