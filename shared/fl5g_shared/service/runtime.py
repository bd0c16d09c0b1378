"""Setting up a station's processes, before they import pyarrow, Numba or Keras."""

import atexit
import ctypes
import gc
import os
import sys

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = 1, -1, -3, -8
_NUMPY_CACHED_SIZES, _NUMPY_CACHED_EACH = range(1, 1024), 7
_OBJECTS_BETWEEN_COLLECTIONS = 10_000


def tune_runtime() -> None:
    sys.meta_path.insert(0, _LeanImports())
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # the others keep 14 MB for each thread
    # By default each batch's memory goes back to the kernel, and faulting it in again is slow.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 8 << 20)
    mallopt(_M_TRIM_THRESHOLD, 24 << 20)
    mallopt(_M_ARENA_MAX, 1)
    mallopt(_M_MXFAST, 0)  # small free blocks then merge with their neighbours
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # the last collection would walk all that was imported


def prefill_numpy_cache() -> None:
    """For a process that stays up: fill NumPy's cache of small blocks now, while they lie side by side.

    NumPy keeps a few freed blocks of each size for good. Gathered as each size first turns up, they end up
    all over the heap, and the gaps between them are too small for a batch. So the heap keeps growing.
    """
    import numpy as np

    blocks = [np.empty(size, np.uint8) for size in _NUMPY_CACHED_SIZES for _ in range(_NUMPY_CACHED_EACH)]
    blocks.clear()


class _LeanImports:
    """Wherever they are installed, pyarrow imports pandas (0.75 s, 50 MB) and Numba imports SciPy."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        if fullname in ("pandas", "scipy"):
            raise ModuleNotFoundError(f"this process does not use {fullname}", name=fullname)
