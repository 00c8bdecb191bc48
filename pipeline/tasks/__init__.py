"""Decoding and metrics for each kind of model."""
