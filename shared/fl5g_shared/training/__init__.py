"""Training a model, checking it and exporting it."""
