"""Sessions on N4: PFCP messages in, session events out."""
