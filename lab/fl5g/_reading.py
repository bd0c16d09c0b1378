"""`fl5g.read` and `fl5g.generate`"""

from collections.abc import Sequence

import pyarrow as pa

from fl5g._inputs import Data, File, inputs_of, path_of, ports_of
from fl5g._logs import collected_warnings
from fl5g_lab.tasks import generate as generating
from fl5g_shared.flows.label_map import LabelMap
from fl5g_shared.flows.memory import table_of
from fl5g_shared.flows.sources import Sources


def read(data: Data, *, label_map: File | None = None, gtpu_ports: Sequence[int] = ()) -> pa.Table:
    """The flows in files of any supported format, captures or tables, as one Arrow table in Argus's columns.

    The other functions take it as it is, or after `.to_pandas()`. Bad rows are left out, and logged.

    Args:
        label_map: a TOML file that gives other data sets' labels a class.
        gtpu_ports: UDP ports that carry GTP-U in captures, besides 2152.
    """
    with collected_warnings():
        sources = Sources(inputs_of(data), ports_of(gtpu_ports), labels=LabelMap.load(path_of(label_map)))
        return table_of([parsed for source in sources for parsed in source.batches])


def generate(
    flows: int = generating.DEFAULT_FLOWS, *, scenario: str | None = None, seed: int = 0
) -> pa.Table:
    """Generated, labelled flows with attacks among them, or one scenario, as `fl5g generate` makes."""
    return pa.Table.from_batches([generating.generate(flows, scenario, seed).to_arrow()])
