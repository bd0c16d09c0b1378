"""What stations report, and what operators set for them."""
