"""Who the coordinator is, and which stations it admits."""
