"""The second stage of detection: weighs verdicts with the shape of traffic, and alone raises alerts."""
