"""Another data set's label columns as one text for each flow, such as `DoS/UDP`."""

import pyarrow as pa
import pyarrow.compute as pc

from fl5g_shared.flows.cells import BLANKS
from fl5g_shared.flows.layouts.layout import Columns

MAX_LABEL = 200  # characters; the rest is cut off

_BLANKS = pa.array([*BLANKS, "-", "(empty)"])
_IOT_23 = r"^\S+\s+(?P<Label>\S+)\s+(?P<DetailedLabel>.*)$"
_MAIN, _DETAIL = ("Category", "Label"), ("Subcategory", "DetailedLabel")


def other_labels(columns: Columns) -> pa.DictionaryArray | None:
    """Null for a flow without one."""
    given = {name: columns[name] for name in (*_MAIN, *_DETAIL) if name in columns}
    if (joined := columns.get("TunnelParentsLabelDetailedLabel")) is not None:
        assert isinstance(joined, pa.DictionaryArray)
        parts = pc.extract_regex(joined.dictionary, _IOT_23)
        for field, words in zip(parts.type, parts.flatten(), strict=True):
            given[field.name] = pa.DictionaryArray.from_arrays(joined.indices, words)
    main, detail = (
        _first_given([given[name] for name in names if name in given]) for names in (_MAIN, _DETAIL)
    )
    if main is not None and detail is not None:
        main = pc.coalesce(pc.binary_join_element_wise(main, detail, "/"), main, detail)
    text = detail if main is None else main
    return None if text is None else text.dictionary_encode()


def tidied(column: pa.DictionaryArray) -> pa.StringArray | None:
    """Without padding, and with null for a blank. None if all are blank."""
    words = pc.utf8_slice_codeunits(pc.utf8_trim_whitespace(column.dictionary), 0, MAX_LABEL)
    words = pc.if_else(pc.is_in(words, _BLANKS), None, words)
    return words.take(column.indices) if words.null_count < len(words) else None


def _first_given(columns: list[pa.DictionaryArray]) -> pa.StringArray | None:
    texts = [text for text in map(tidied, columns) if text is not None]
    return pc.coalesce(*texts) if texts else None
