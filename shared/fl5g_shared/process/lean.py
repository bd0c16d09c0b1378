"""Setting up a process that streams flows, before it imports numpy or pyarrow."""

import atexit
import ctypes
import gc
import os
import sys
from importlib.abc import MetaPathFinder

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_OBJECTS_BETWEEN_COLLECTIONS = 10_000


def keep_lean() -> None:
    sys.meta_path.insert(0, _NoPandas())
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # idle workers would spin, and the matrices here are tiny
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # the others keep 14 MB for each thread
    # By default each batch's memory goes back to the kernel, and faulting it in again is slow.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 8 << 20)
    mallopt(_M_TRIM_THRESHOLD, 24 << 20)
    mallopt(_M_ARENA_MAX, 1)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # the last collection would walk all that was imported


class _NoPandas(MetaPathFinder):
    """pyarrow imports pandas wherever that is installed, which costs 0.75 s and 50 MB."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        if fullname == "pandas":
            raise ModuleNotFoundError("this process does not use pandas", name=fullname)
