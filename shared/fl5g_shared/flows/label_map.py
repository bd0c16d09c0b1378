"""Giving other data sets' labels our classes, by the shipped table and the user's."""

import fnmatch
import functools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fl5g_shared.cli.config import read_toml
from fl5g_shared.cli.display import printable
from fl5g_shared.errors import ConfigError
from fl5g_shared.flows.decoding import ParsedBatch
from fl5g_shared.flows.label_text import MAX_LABEL
from fl5g_shared.flows.schema import UNLABELLED, Proto, class_code, parse_class
from fl5g_shared.formats import Format

FORMAT: Format[dict[str, Any]] = Format()
MAX_ENTRIES = 1000
MAX_COUNTED, MAX_NAMED = 1000, 10  # different unknown labels

log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    pattern: re.Pattern[str]
    classes: tuple[int, ...]  # by protocol


@dataclass
class UnknownLabels:
    """How many flows bear a label that has no class, and which labels those are."""

    total: int = 0
    _counts: Counter[str] = field(default_factory=Counter)

    def add(self, text: pa.DictionaryArray | None) -> None:
        if text is None:
            return
        counts = np.bincount(text.indices.drop_null().to_numpy())
        self.total += int(counts.sum())
        commonest = np.argsort(-counts, kind="stable")[: min(MAX_COUNTED, np.count_nonzero(counts))]
        self._counts.update(
            dict(zip(text.dictionary.take(commonest).to_pylist(), counts[commonest].tolist(), strict=True))
        )
        self._counts = Counter(dict(self._counts.most_common(MAX_COUNTED)))

    def commonest(self) -> dict[str, int]:
        return {printable(label): count for label, count in self._counts.most_common(MAX_NAMED)}

    def __str__(self) -> str:
        named = [f"{label} ({count:,})" for label, count in self.commonest().items()]
        return ", ".join([*named, *["and others"] * (len(self._counts) > MAX_NAMED)])


class LabelMap:
    """The first entry that matches counts. A label that none matches may itself name a class."""

    def __init__(self, entries: Sequence[_Entry]) -> None:
        self._entries = entries
        self._classes = functools.lru_cache(4096)(self._look_up)

    @staticmethod
    def load(path: Path | str | None = None) -> "LabelMap":
        """The user's entries, ahead of the shipped ones."""
        return LabelMap([*_entries(Path(path)), *SHIPPED._entries]) if path else SHIPPED

    def apply(self, parsed: ParsedBatch) -> ParsedBatch:
        """Afterwards, only flows whose label has no class have a `label_text`."""
        flows, text = parsed.flows, parsed.label_text
        if text is None:
            return parsed
        table = np.array(
            [*map(self._classes, text.dictionary.to_pylist()), [UNLABELLED] * len(Proto)], np.int8
        )
        indices = text.indices.fill_null(len(table) - 1).to_numpy()
        codes = flows.codes.copy()
        flows = replace(flows, codes=codes)
        np.copyto(flows.label, table[indices, flows.proto], where=flows.label == UNLABELLED)
        unknown = (flows.label == UNLABELLED) & (indices < len(table) - 1)
        left = pa.DictionaryArray.from_arrays(indices, text.dictionary, mask=~unknown)
        return replace(parsed, flows=flows, label_text=left, unknown_labels=int(unknown.sum()))

    def _look_up(self, label: str) -> tuple[int, ...]:
        whole, main = _plain(label), _plain(label.partition("/")[0])
        for pattern, classes in self._entries:
            if pattern.match(whole) or pattern.match(main):
                return classes
        return (max(class_code(main), UNLABELLED),) * len(Proto)


def with_classes(batches: Iterable[ParsedBatch], name: str, labels: LabelMap | None) -> Iterator[ParsedBatch]:
    """One input's batches. Without a map, only the names of our classes in our own columns count."""
    unknown = UnknownLabels()
    for parsed in batches:
        mapped = labels.apply(parsed) if labels else parsed
        unknown.add(mapped.label_text)
        yield mapped
    if unknown.total:
        why = "being none of the classes" if labels else "since no --label-map was given"
        log.warning("%s: %d labels are ignored, %s: %s", printable(name), unknown.total, why, unknown)


def _entries(path: Path) -> list[_Entry]:
    content = read_toml(path)
    if "format" not in content:
        raise ConfigError(f"{path}: a label map begins with the line `format = {FORMAT.version}`")
    content = FORMAT.upgrade(content, content["format"], path)
    labels = content.get("labels", {})
    if content.keys() - {"format", "labels"} or not isinstance(labels, dict):
        raise ConfigError(f"{path}: a label map has only `format`, and its entries under `[labels]`")
    if len(labels) > MAX_ENTRIES:
        raise ConfigError(f"{path}: it has over {MAX_ENTRIES} entries; `*` can stand for any text in a label")
    entries = []
    for label, meaning in sorted(labels.items(), key=lambda entry: -len(entry[0].replace("*", ""))):
        try:
            entries.append(_Entry(_pattern(label), _by_protocol(meaning)))
        except ValueError as error:
            raise ConfigError(printable(f"{path}: {label[:60]!r}: {str(error)[:300]}")) from error
    return entries


def _pattern(label: str) -> re.Pattern[str]:
    if len(label) > MAX_LABEL:
        raise ValueError(f"a label has at most {MAX_LABEL} characters")
    return re.compile(fnmatch.translate(re.sub(r"([\[?])", r"[\1]", _plain(label))))


def _by_protocol(meaning: object) -> tuple[int, ...]:
    protocols = [proto.name.lower() for proto in Proto]
    named = meaning if isinstance(meaning, dict) else dict.fromkeys(protocols, meaning)
    named = {protocol.lower(): name for protocol, name in named.items()}
    if named.keys() - set(protocols) or not all(isinstance(name, str) for name in named.values()):
        raise ValueError(
            f"give a class in quotes, or one for each of some protocols ({', '.join(protocols)}). "
            "A label with a point in it needs quotes too"
        )
    classes = [str(named.get(protocol, "")) for protocol in protocols]
    return tuple(class_code(parse_class(name)) if name else UNLABELLED for name in classes)


def _plain(label: str) -> str:
    return re.sub(r"[\s_-]", "", label).casefold()


SHIPPED = LabelMap(_entries(Path(__file__).with_name("labels.toml")))
