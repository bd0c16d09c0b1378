"""Generated flow records, for tests, benchmarks and the demo. No packet is ever sent."""
