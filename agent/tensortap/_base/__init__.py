"""What every layer shares: the guard, patches, the fork hook, context and records."""
