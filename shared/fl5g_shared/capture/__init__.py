"""Reading Argus's binary records, through its client ra."""
