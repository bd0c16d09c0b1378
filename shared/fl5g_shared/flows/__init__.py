"""Flow records: their columns, and reading them from files, pipes and messages."""
