"""The labels of images and recordings, in each form that data sets have."""
