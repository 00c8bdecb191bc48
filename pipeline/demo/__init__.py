"""A small trained detector and the generated scenes that it detects shapes in."""
