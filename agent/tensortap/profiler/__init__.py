"""Events, which become spans."""
