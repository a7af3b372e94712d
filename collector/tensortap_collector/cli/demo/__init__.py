"""`tensortap demo`: a small fleet on this machine, two faults, and the issues that find them."""
