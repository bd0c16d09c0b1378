"""A whole fleet on one host, from an untrained model."""
