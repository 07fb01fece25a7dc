"""The command line: parse arguments, show progress, print errors. Internal."""
