"""Compiling the loops that cannot be vectorised, and keeping the machine code for the next start."""

import functools
import hashlib
import logging
import os
import pickle
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import caching, cgutils
from numba.extending import intrinsic

from fl5g_shared.files import locked

P = ParamSpec("P")
T = TypeVar("T")

AHEAD = 4  # rows between a `prefetch` and the use of what it fetched
_OUR_IMPORT = re.compile(r"^from (fl5g_[\w.]+) import (\w*)", re.MULTILINE)
_STAR_IMPORT = re.compile(rb"^from (fl5g_[\w.]+) import \*", re.MULTILINE)

log = logging.getLogger(__name__)

# Numba makes a float of a signed and an unsigned number, and its int() leaves the type as it is.
signed = cast(Callable[[Any], int], np.int64)


def compiled(function: Callable[P, T], *, checked: bool = True, inline: bool = False) -> Callable[P, T]:
    """Indices are checked unless `checked` is False, which is only for those that no input can choose."""
    options = {"nogil": True, "boundscheck": checked, "inline": "always" if inline else "never"}
    return _compile(function, options)


def in_place(function: Callable[P, T], *, checked: bool = True) -> Callable[P, T]:
    """For a function that makes no array, so that Numba need not count references."""
    return _compile(function, {"nogil": True, "boundscheck": checked, "_nrt": False, "forceinline": True})


def _prefetch(_typing: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        hints = [cgutils.int32_t(hint) for hint in (0, 3, 1)]  # to be read, kept in every cache, data
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), [address, *hints]
        )
        return context.get_dummy_value()

    return numba.void(array, numba.int64), generate


# In compiled code: ask the processor for an element that is needed soon. Any index is safe.
prefetch = cast(Callable[[Any, Any], None], intrinsic(_prefetch))


def _compile(function: Callable[P, T], options: dict[str, Any]) -> Callable[P, T]:
    dispatcher = numba.njit(**options)(function)
    if cache_folder():
        dispatcher._cache = _Cache(function)  # what `cache=True` does, with Numba's own choice of folder
    return cast(Callable[P, T], dispatcher)


@functools.cache
def cache_folder() -> Path | None:
    """The first usual place that no other user can change, since what is in it gets run."""
    for folder in _usual_places():
        with suppress(OSError):
            if private := _made_private(folder):
                return private
    log.warning("each start compiles again: set XDG_CACHE_HOME to a folder that only this user can write")
    return None


def _usual_places() -> Iterator[Path]:
    for variable in "CACHE_DIRECTORY", "XDG_CACHE_HOME":  # systemd sets the first
        if (named := Path(os.environ.get(variable, ""))).is_absolute():
            yield named / "fl5g"
    yield Path("/var/tmp", own := f"fl5g-cache-{os.geteuid()}")  # the same whatever HOME is, as under sudo
    with suppress(RuntimeError):  # this user has no home
        yield Path.home() / ".cache/fl5g"
    yield Path(os.environ.get("TMPDIR") or "/tmp", own)


def _made_private(folder: Path) -> Path | None:
    folder = Path(os.path.realpath(folder.parent), folder.name)
    for step in (*reversed(folder.parents), folder):
        if not os.path.lexists(step):
            step.mkdir(0o700, exist_ok=True)
        found = step.lstat()
        replaceable = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not found.st_mode & stat.S_ISVTX
        if replaceable or found.st_uid not in (0, os.geteuid()) or not stat.S_ISDIR(found.st_mode):
            return None
    closed = not found.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return folder if closed and os.access(folder, os.W_OK, effective_ids=True) else None


@functools.cache
def _digest(source: str) -> bytes:
    """Of a file and those of ours that it imports from, whose constants end up in its machine code."""
    found = _OUR_IMPORT.findall(Path(source).read_text("utf-8"))
    imported = (sys.modules.get(name) for module, first in found for name in (module, f"{module}.{first}"))
    files = [source, *(module.__file__ for module in imported if module and module.__file__)]
    contents = [Path(file).read_bytes() for file in files]
    passed_on = [sys.modules[name.decode()].__file__ for name in _STAR_IMPORT.findall(b"\n".join(contents))]
    contents += [Path(file).read_bytes() for file in passed_on if file]
    return hashlib.sha256(b"".join(contents)).digest()


class _Locator(caching.UserProvidedCacheLocator):  # type: ignore[misc]
    @classmethod
    def from_function(cls, function: Any, source: str) -> Any:
        return cls(function, source)

    def get_cache_path(self) -> str:
        return f"{cache_folder()}/{self.get_suitable_cache_subpath(self._py_file)}"

    def get_source_stamp(self) -> bytes:
        return _digest(self._py_file)


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    """A full disk, or a file that a power cut left short, costs a compile and not the start."""

    class _impl_class(caching.CompileResultCacheImpl):  # type: ignore[misc]
        _locator_classes = (_Locator,)

    def _alone(self) -> Any:
        """Two processes that save at once can give two signatures the same file."""
        return locked(cast(Path, cache_folder()))

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            with self._alone():
                return super().load_overload(signature, context)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            log.warning("compiling again, as the code in %s is unreadable: %s", self.cache_path, error)
            with suppress(OSError):  # saving reports it
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            with self._alone():
                super().save_overload(signature, result)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            log.warning("cannot keep compiled code in %s: %s", self.cache_path, error)
