"""Exceptions, reported so that one failure counts once."""
