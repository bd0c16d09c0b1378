"""Where alerts go: standard output, a file, syslog and a webhook."""
