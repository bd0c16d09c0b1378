"""From the socket to verdicts, and on to all that follows them."""
