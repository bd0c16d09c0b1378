"""Rounds, with no process or socket of their own, and the models that they make."""
