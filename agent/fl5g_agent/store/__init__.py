"""What a station keeps: labelled flows, recent flows, incidents and the operator's labels."""
