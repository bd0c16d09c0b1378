"""The stations' HTTPS port."""
