"""`tensortap demo`: a small fleet on this machine, five faults, and the issues that find them."""
