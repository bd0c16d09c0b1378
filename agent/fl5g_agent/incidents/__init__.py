"""Incidents: what is reported about an attack, and the allow rules that excuse one."""
