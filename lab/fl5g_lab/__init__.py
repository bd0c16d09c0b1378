"""The researcher's commands: demo, train, evaluate and compare."""
