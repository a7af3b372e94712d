"""The command line. `app` lists the commands, which are in modules by subject."""
