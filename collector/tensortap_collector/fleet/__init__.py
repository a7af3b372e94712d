"""What collectors do about the fleet as a whole, one of them at a time."""
