"""Watches torch modules."""
