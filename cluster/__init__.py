"""The driver loop, and everything that touches Ray. Internal."""
