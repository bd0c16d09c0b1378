"""From packets to flow records, through Argus."""
