"""`tensortap export` and `tensortap import`, and the files that they write and read."""
