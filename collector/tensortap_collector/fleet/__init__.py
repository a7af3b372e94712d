"""Checks of the fleet as a whole. A detector is one file here, and one line in checks.py."""
