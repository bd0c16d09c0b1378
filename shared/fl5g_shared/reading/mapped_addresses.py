"""IPv4-mapped addresses, which dual-stack exporters print for IPv4 hosts."""

import pyarrow as pa
import pyarrow.compute as pc

_PREFIX = r"(?i)^[0:]*:ffff:"
_DOTTED = _PREFIX + r"(\d+\.\d+\.\d+\.\d+)$"
_HEXADECIMAL = _PREFIX + r"(?P<high>[0-9a-f]{1,4}):(?P<low>[0-9a-f]{1,4})$"


def unmapped(column: pa.StringArray, text: bytes) -> pa.StringArray:
    """The addresses, with `::ffff:10.0.0.1` and `::ffff:a00:1` as `10.0.0.1`. `text` is the column's data."""
    if b":" not in text or b":ffff:" not in text.lower():
        return column
    column = pc.replace_substring_regex(column, _DOTTED, r"\1")
    groups = pc.extract_regex(column, _HEXADECIMAL)
    if groups.null_count == len(groups):
        return column
    octets = []
    for digits in groups.flatten():
        group = pc.binary_join_element_wise("0x", digits, "").cast(pa.int32())
        octets += [pc.shift_right(group, 8).cast(pa.string()), pc.bit_wise_and(group, 255).cast(pa.string())]
    return pc.coalesce(pc.binary_join_element_wise(*octets, "."), column)
