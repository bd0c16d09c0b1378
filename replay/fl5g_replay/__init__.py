"""Feeding flows to an agent: replay, the live sensor and generated traffic."""
