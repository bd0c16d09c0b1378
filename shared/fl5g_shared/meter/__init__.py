"""The flow meter: packets in, records like Argus's out."""
