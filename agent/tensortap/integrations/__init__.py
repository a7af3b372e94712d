"""The only code that knows the runtimes."""
