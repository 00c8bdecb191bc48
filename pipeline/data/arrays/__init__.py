"""Arrays as data: .npy and .npz files, and Polygraphy's loaders and saved inputs."""
