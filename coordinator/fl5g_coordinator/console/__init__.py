"""The operators' console: web pages and a JSON API, on a port of their own."""
