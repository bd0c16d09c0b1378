"""Putting the files of systemd/ in their places on a host."""
