"""Dataset readers, the trajectory schema and the run folder. Internal."""
