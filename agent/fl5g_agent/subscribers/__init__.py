"""Naming the subscribers in alerts."""
