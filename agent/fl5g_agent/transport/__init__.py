"""The agent's ZeroMQ endpoints: flows in; alerts and verdicts out."""
