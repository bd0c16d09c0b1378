"""What the functions take, and its form inside fl5g."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeAlias

import pyarrow as pa

from fl5g_shared.cli.command import GTPU_PORTS
from fl5g_shared.errors import ConfigError, InputError
from fl5g_shared.files import write_atomically
from fl5g_shared.flows.memory import InMemory, Input


class Table(Protocol):
    """A pandas frame, an Arrow table, or anything else that Arrow can take as one."""

    def __arrow_c_stream__(self, requested_schema: None = None) -> object: ...


File: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = File | Table | Sequence[File | Table]


@dataclass(frozen=True)
class Model:
    """What `train` gives. It can stand wherever the path of a model file can."""

    content: bytes = field(repr=False)  # of its ONNX file

    def save(self, path: File) -> None:
        """Write the .onnx file that the commands take as `--model`."""
        write_atomically(Path(path), self.content)


def inputs_of(data: Data, name: str = "table", *, optional: bool = False) -> list[Input]:
    """Tables are named `name`, with their place from 1 if there are several inputs."""
    items = list(data) if isinstance(data, list | tuple) else [data]
    if not items and not optional:
        raise InputError("give at least one file or table")
    return [_input(item, f"{name}-{n}" if len(items) > 1 else name) for n, item in enumerate(items, 1)]


def is_frame(item: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(item, pandas.DataFrame)


def path_of(file: File | None) -> Path | None:
    return None if file is None else Path(file).expanduser()


def model_of(model: Model | File | None) -> Path | bytes | None:
    return model.content if isinstance(model, Model) else path_of(model)


def ports_of(gtpu_ports: Sequence[int]) -> list[int]:
    if not all(0 < port < 65536 for port in gtpu_ports):
        raise ConfigError("gtpu_ports must be from 1 to 65535")
    return [*GTPU_PORTS, *gtpu_ports]


def _input(item: object, name: str) -> Input:
    if isinstance(item, str | os.PathLike):
        path = Path(item).expanduser()
        if item != "-":
            path.stat()  # so that a misspelt name is found before the other files are read
        return path
    if is_frame(item):
        return InMemory.of_frame(name, item)
    if hasattr(item, "__arrow_c_stream__") and getattr(item, "ndim", 2) == 2:
        return InMemory(name, pa.table(item))
    raise TypeError(
        f"expected a path, a pandas frame, an Arrow table or a list of them, not {type(item).__name__}"
    )
