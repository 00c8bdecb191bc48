"""What the graph says of an output: its parts, whether its rows are selected, and whether it has a batch axis."""
