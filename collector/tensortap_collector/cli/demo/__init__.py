"""`tensortap demo`: a small fleet on this machine, three faults, and the issues that find them."""
