"""One module for each subcommand. Each has `add_to(commands)` and imports what is heavy only when run."""
