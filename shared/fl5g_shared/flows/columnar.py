"""Parquet and Feather files, read by a child process whose memory and processor time are limited.

What such a file says of its own sizes may be untrue, and pyarrow takes no limit. So the kernel sets one. The
child has the file as its standard input, and writes the columns that are used as a plain Arrow stream.
"""

import io
import os
import resource
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from fl5g_shared.cli.display import printable
from fl5g_shared.errors import InputError
from fl5g_shared.flows.arrow import check_type, plain, with_tunnel_types
from fl5g_shared.flows.batch import TUNNEL
from fl5g_shared.flows.decoding import ParsedBatch, decode_with_tunnels
from fl5g_shared.flows.header import used_columns

MAX_MEMORY = 192 << 20  # beyond what the child needs to start
BATCH_ROWS = 8192
MAX_BATCH_BYTES = 16 << 20

MAX_RATIO, ANY_RATIO_BYTES = 200, 1 << 20
_LEAST_ROW_BYTES = 64  # what a row counts for, though its columns be null and take no room
_SECONDS, _BYTES_A_SECOND = 5, 100_000
_STDIN = "/dev/stdin"
_TOO_LARGE = "a part of it unpacks to too much; write it in smaller batches or row groups, or as CSV"


def read_table(
    file: io.BufferedReader, form: str, extra: Mapping[str, pa.DataType] | None
) -> Iterator[ParsedBatch]:
    """Errors are given by row, from 1."""
    if not file.seekable():
        raise InputError(f"{form} cannot be read from a pipe; give the file's name")
    command = [sys.executable, "-P", "-m", __name__, form, *(extra or ())]
    settings = {"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "1"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=file, stdout=pipe, stderr=pipe, env=os.environ | settings) as child:
        assert child.stdout and child.stderr
        try:
            rows = 1
            for batch in _received(child.stdout):
                parsed = decode_with_tunnels(with_tunnel_types(batch), extra)
                yield replace(parsed, errors={rows + row: why for row, why in parsed.errors.items()})
                rows += len(batch)
            stderr = child.stderr.read().decode(errors="replace").strip()
            if status := child.wait():
                cause = stderr.rpartition("\n")[2] if status == 1 else "it is damaged, or too large inside"
                raise InputError(printable(cause))
        finally:
            child.kill()


def _received(pipe: object) -> Iterator[pa.RecordBatch]:
    with suppress(pa.ArrowInvalid, OSError):  # the child has failed, and says why
        yield from pa.ipc.open_stream(pipe)


def _convert(form: str, extra: Sequence[str]) -> None:
    packed, unpacked, writer = os.fstat(0).st_size, 0, None
    for batch in (_parquet if form == "Parquet" else _feather)(packed, extra):
        for field in batch.schema:
            check_type(field)
        for start in range(0, len(batch), BATCH_ROWS):
            columns = [plain(column) for column in batch.slice(start, BATCH_ROWS).columns]
            part = pa.record_batch(columns, batch.schema.names)
            if part.nbytes > MAX_BATCH_BYTES:
                raise InputError(_TOO_LARGE)
            unpacked += max(part.nbytes, _LEAST_ROW_BYTES * len(part))
            _check_ratio(unpacked, packed)
            writer = writer or pa.ipc.new_stream(sys.stdout.buffer, part.schema)
            writer.write_batch(part)
    if writer:
        writer.close()


def _parquet(size: int, extra: Sequence[str]) -> Iterator[pa.RecordBatch]:
    from pyarrow import parquet

    _limit_process(size)
    file = parquet.ParquetFile(pa.OSFile(_STDIN), pre_buffer=False, buffer_size=1 << 16)
    _check_ratio(_LEAST_ROW_BYTES * file.metadata.num_rows, size)
    used = _used(file.schema_arrow, extra)
    for batch in file.iter_batches(BATCH_ROWS, columns=list(used), use_threads=False):
        yield from _flat(batch, used)


def _feather(size: int, extra: Sequence[str]) -> Iterator[pa.RecordBatch]:
    _limit_process(size)
    source = pa.OSFile(_STDIN)
    used = _used(pa.ipc.open_file(source).schema, extra)
    options = pa.ipc.IpcReadOptions(
        use_threads=False,
        ensure_alignment=pa.ipc.Alignment.DataTypeSpecific,
        included_fields=sorted(set(used.values())),
    )
    file = pa.ipc.open_file(source, options=options)
    for place in range(file.num_record_batches):
        batch = file.get_batch(place)
        _check_ratio(_LEAST_ROW_BYTES * len(batch), size)
        yield from _flat(batch, used)


def _used(schema: pa.Schema, extra: Sequence[str]) -> dict[str, int]:
    """The places of the columns that we use, by name. A struct's fields count, such as flow.start."""
    leaves = [(leaf.name, place) for place, field in enumerate(schema) for leaf in field.flatten()]
    wanted = (*extra, *(TUNNEL.names if set(TUNNEL.names) <= set(schema.names) else ()))
    return dict(leaves[used] for used in used_columns([name for name, _ in leaves], wanted))


def _flat(batch: pa.RecordBatch, names: Iterable[str]) -> list[pa.RecordBatch]:
    batch.validate(full=True)
    batches: list[pa.RecordBatch] = pa.table(batch).flatten().select(list(names)).to_batches()
    return batches


def _limit_process(file_bytes: int) -> None:
    held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    seconds = _SECONDS + file_bytes // _BYTES_A_SECOND
    limits = {resource.RLIMIT_DATA: held + MAX_MEMORY, resource.RLIMIT_CPU: seconds, resource.RLIMIT_CORE: 0}
    for kind, most in limits.items():
        now, ceiling = resource.getrlimit(kind)
        resource.setrlimit(kind, (most if now == resource.RLIM_INFINITY else min(most, now), ceiling))


def _main(form: str, *extra: str) -> None:
    from fl5g_shared.service.runtime import tune_runtime

    tune_runtime()
    try:
        _convert(form, extra)
    except InputError as error:
        sys.exit(str(error))
    except (MemoryError, pa.ArrowException, OSError, ValueError) as error:
        if isinstance(error, MemoryError) or "alloc" in str(error):
            sys.exit(_TOO_LARGE)
        sys.exit(f"it is damaged or cut short, as {form}: {' '.join(str(error).split())[:200]}")


def _check_ratio(unpacked: int, packed: int) -> None:
    if unpacked > ANY_RATIO_BYTES + MAX_RATIO * packed:
        raise InputError(f"it unpacks to over {MAX_RATIO} times its size; if that is right, give it as CSV")


if __name__ == "__main__":
    _main(*sys.argv[1:])
