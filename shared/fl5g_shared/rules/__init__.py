"""Allow rules and detection rules as operators write them, at a station or at the coordinator."""
