"""Compiling the loops that cannot be vectorised.

Numba's cache notices a change to a function's own file only, so a compiled function calls none in another.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import numba

P = ParamSpec("P")
T = TypeVar("T")


def compiled(function: Callable[P, T], *, checked: bool = True, inline: bool = False) -> Callable[P, T]:
    """Indices are checked unless `checked` is False, which is only for those that no input can choose."""
    options = {
        "cache": True,
        "nogil": True,
        "boundscheck": checked,
        "inline": "always" if inline else "never",
    }
    return cast(Callable[P, T], numba.njit(**options)(function))
