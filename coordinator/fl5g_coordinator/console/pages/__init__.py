"""One module for each part of the console, with its pages, its JSON and its changes."""

from fl5g_coordinator.console.pages import audit_log, incidents, learning, policy, stations
from fl5g_coordinator.console.visit import Change, Page, Read

ROUTES: list[Page | Read | Change] = [
    *stations.ROUTES,
    *incidents.ROUTES,
    *learning.ROUTES,
    *policy.ROUTES,
    *audit_log.ROUTES,
]
