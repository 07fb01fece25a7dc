"""Whole jobs made of stages, and the built-in tasks. Internal."""
