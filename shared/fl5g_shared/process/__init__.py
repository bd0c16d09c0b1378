"""What every fl5g program needs: its command line, configuration, state, children and status."""
