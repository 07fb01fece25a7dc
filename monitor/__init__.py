"""Metrics, TensorBoard and plots. Internal."""
