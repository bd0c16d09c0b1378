"""What detection needs of a model: its features, its file and its scores."""
