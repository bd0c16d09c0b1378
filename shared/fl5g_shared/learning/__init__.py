"""One model: its features, its file, its training and its scores."""
