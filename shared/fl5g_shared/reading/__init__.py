"""From files, pipes and messages to checked flows."""
