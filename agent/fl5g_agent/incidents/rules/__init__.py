"""The rules: each takes a Case and returns a Finding, or None where the traffic is innocent."""
