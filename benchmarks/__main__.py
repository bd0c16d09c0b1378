"""Every benchmark but the soak, one after another. Run it on a quiet machine."""

import subprocess
import sys

for name in (
    "throughput",
    "formats",
    "latency",
    "footprint",
    "incidents",
    "model",
    "store",
    "feed",
    "meter",
    "alert_delay",
    "fleet",
    "large_fleet",
    "rounds",
    "study",
):
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
