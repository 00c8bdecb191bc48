"""What a model says about its data: its kind, its classes or characters, and its inputs beside the image."""
