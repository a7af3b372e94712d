"""What the agent and the collector agree on. Imports neither."""

__version__ = "0.1.0"
