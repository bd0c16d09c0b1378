"""How far the meter agrees with Argus on real captures. Give the folder of real data."""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measuring import report
from tests.shared.meter import oracle


def main(data):
    for name, tuning in ("tuned on", True), ("kept aside", False):
        paths = oracle.captures(data, tuning)
        with ThreadPoolExecutor(16) as pool:  # Argus mostly sleeps
            results = list(pool.map(oracle.agreement, paths))
        found = sum(results, Counter())
        report(f"{name}: connections in {len(paths)} captures", f"{found['connections']:,}")
        for what in "totals", "verdicts":
            report(f"  with the same {what}", f"{found[what] / found['connections']:.2%}")
        single = sum((one for one in results if not one["duplicates"]), Counter())
        report("  connections in captures without duplicates", f"{single['connections']:,}")
        report("    with the same totals", f"{single['totals'] / single['connections']:.2%}")
        for path, one in zip(paths, results, strict=True):
            if (others := one["connections"] - min(one["totals"], one["verdicts"])) >= 10:
                report(f"  {path.name}", f"{others} of {one['connections']} differ")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
