"""The live sensor: a link's packets through the meter, and its flows to an agent."""
