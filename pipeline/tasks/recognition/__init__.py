"""Recognizing a model's task from its graph, its outputs, the data and the options."""
