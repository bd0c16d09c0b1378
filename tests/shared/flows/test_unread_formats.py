"""A file in a format that is not read is refused by that format's name."""

import gzip

import pyarrow as pa
import pytest

from fl5g_shared.errors import InputError
from fl5g_shared.flows.reader import read_flows


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pa.compress(b"Dur,Proto\n", "zstd", asbytes=True), "compressed with Zstandard"),
        (pa.compress(b"Dur,Proto\n", "lz4", asbytes=True), "compressed with LZ4"),
        (b"7z\xbc\xaf\x27\x1c\0\4", "compressed with 7-Zip"),
        (gzip.compress(b"PAR1\x15\4", mtime=0), "a compressed Parquet file"),
    ],
    ids=["zstd", "lz4", "7z", "parquet.gz"],
)
def test_the_refusal_names_the_format(tmp_path, content, cause):
    (path := tmp_path / "flows").write_bytes(content)
    with pytest.raises(InputError, match=f"flows: it is {cause}; unpack it first"):
        list(read_flows(path))
