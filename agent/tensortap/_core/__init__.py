"""The running agent: what routes, samples and counts every record."""
