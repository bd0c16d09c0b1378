"""`fl5g compare`: the five-strategy study, on the deployed system's own training and round loop."""
