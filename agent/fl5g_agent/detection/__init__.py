"""Host counters, and the rules on them that open incidents."""
