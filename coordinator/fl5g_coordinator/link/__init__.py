"""Flower's processes behind the gateway."""
