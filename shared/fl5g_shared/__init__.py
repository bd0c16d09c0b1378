"""What stations and coordinator must agree on.

Every fl5g process imports this package first, so this is where the libraries' calls home are switched off,
and where NumPy is held to one thread.
"""

import os
import sys

os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    ORT_DISABLE_TELEMETRY="1",
)
if "fl5g" not in sys.modules:  # a program that imports fl5g keeps its own threads
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the matrices are small, and its idle threads spin
