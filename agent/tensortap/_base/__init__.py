"""What every layer shares: the guard, ids, context and records. Imports no other layer."""
