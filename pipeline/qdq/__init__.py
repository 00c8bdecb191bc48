"""Placing, fitting, writing, reading and linting Q/DQ."""
