"""What `fl5g train`, `evaluate`, `compare` and `generate` do, for the commands and for `import fl5g`."""
