"""`tensortap doctor`: what would keep telemetry from flowing here, and how to fix it."""
