"""What every fl5g command needs: arguments, configuration and output."""
