"""The `fl5g` command: trying, training, studying and installing the detector."""
