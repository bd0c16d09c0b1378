"""Read flow records or captures into one table: python examples/read.py [FILE...]"""

import sys
import tempfile
from pathlib import Path

from pyarrow import csv

import fl5g

with tempfile.TemporaryDirectory() as folder:
    sample = Path(folder, "generated.csv")
    csv.write_csv(fl5g.generate(2000), sample)
    flows = fl5g.read(sys.argv[1:] or sample)

print(len(flows), "flows")
for row in flows.group_by("Proto").aggregate([("SrcBytes", "sum")]).to_pylist():
    print(f"{row['Proto']:10}{row['SrcBytes_sum']:14,.0f} bytes sent")
