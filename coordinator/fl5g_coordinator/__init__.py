"""The coordinator: enrolment, rounds and the global models."""
