"""Observing tensors, and turning their statistics into thresholds."""
