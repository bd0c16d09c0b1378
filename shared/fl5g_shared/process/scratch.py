"""A folder in the state directory for all that Flower, Keras and TensorFlow would write elsewhere."""

import shutil
from pathlib import Path


def fresh_scratch(folder: Path) -> dict[str, str]:
    """Empty the folder, and give the environment that keeps a process within it and away from any proxy."""
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(mode=0o700)
    return {
        **dict.fromkeys(["FLWR_HOME", "KERAS_HOME", "MPLCONFIGDIR", "TMPDIR"], str(folder)),
        **dict.fromkeys(["NO_PROXY", "no_proxy"], "*"),
        **dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"),
        "FLWR_LOG_LEVEL": "ERROR",
        "PYTHONUNBUFFERED": "1",
    }
