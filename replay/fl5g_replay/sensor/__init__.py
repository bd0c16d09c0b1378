"""The live sensor: packets through Argus, and its flows to an agent."""
