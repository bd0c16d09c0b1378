"""Argus's records as `ra` prints them: with every column that the model uses, or with fewer."""

from fl5g_shared.flows.batch import COUNTS, MEASURES
from fl5g_shared.flows.layouts.layout import Layout

WHOLE = Layout("Argus", (*MEASURES, "Proto", "State", "Cause"))
SHORT = Layout("Argus with fewer columns", (*COUNTS, "Proto"), convert=lambda columns: None)
