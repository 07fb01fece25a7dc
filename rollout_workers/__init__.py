"""Sample and score. Internal."""
