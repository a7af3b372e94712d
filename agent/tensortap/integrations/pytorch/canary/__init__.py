"""The canary of a watched torch module."""
