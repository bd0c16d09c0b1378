"""What `fl5g train`, `evaluate` and `compare` do. The commands and `import fl5g` both call these."""
