"""Typed settings, and the errors that users see. Internal."""
