"""Plugins for serving engines. They start the agent, so they are a layer above `_api`."""
