"""What every long-running fl5g program needs: state, children, status and metrics."""
