"""What `tensortap run` puts into a Python program, before the program's first line."""
