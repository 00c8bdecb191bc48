"""The output folder: atomic publishing, reuse of finished stages, the manifest."""
