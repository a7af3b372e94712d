"""The hooks into the Python process itself."""
