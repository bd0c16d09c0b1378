"""The tools whose flow records are read. A table has the first layout whose needed columns it holds."""

from fl5g_shared.flows.layouts import argus, eve, nfdump, unsw, zeek

ARGUS_LAYOUTS = (argus.WHOLE, unsw.UNSW, argus.SHORT, argus.NO_DURATION)
LAYOUTS = (*ARGUS_LAYOUTS, zeek.CONN, eve.FLOW, nfdump.CSV, nfdump.FAST)
