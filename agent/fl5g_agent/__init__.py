"""The station's detector: stream, incidents, alerts, labels and local training."""
