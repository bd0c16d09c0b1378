"""Acting on incidents: running the operator's command, and the shipped one that blocks senders."""
