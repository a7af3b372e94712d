"""The worker as one of a fleet: its heartbeats, its stuck steps and its live settings."""
