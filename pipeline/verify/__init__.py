"""Comparing a candidate with the float model, and reaching a verdict."""
