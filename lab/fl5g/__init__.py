"""fl5g from Python: `read`, `detect`, `train`, `evaluate` and `compare`. See docs/python.md.

Each takes a path, a pandas frame, an Arrow table, or a list of these. Failures that a user can act on are
subclasses of `Fl5gError`; a file that cannot be opened is an `OSError`.
"""

import importlib
from typing import TYPE_CHECKING

from fl5g_shared.errors import ConfigError, Fl5gError, InputError, MissingExtraError, ModelError

if TYPE_CHECKING:
    from fl5g._detection import Detection, detect
    from fl5g._inputs import Model
    from fl5g._learning import compare, evaluate, train
    from fl5g._reading import generate, read

__all__ = [
    "ConfigError",
    "Detection",
    "Fl5gError",
    "InputError",
    "MissingExtraError",
    "Model",
    "ModelError",
    "compare",
    "detect",
    "evaluate",
    "generate",
    "read",
    "train",
]

_MODULES = {
    **dict.fromkeys(("Detection", "detect"), "_detection"),
    **dict.fromkeys(("compare", "evaluate", "train"), "_learning"),
    "Model": "_inputs",
    **dict.fromkeys(("generate", "read"), "_reading"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The libraries behind a function are imported at its first use."""
        if name not in _MODULES:
            raise AttributeError(f"module 'fl5g' has no attribute {name!r}")
        return getattr(importlib.import_module(f"fl5g.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
