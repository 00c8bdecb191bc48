"""Building TensorRT engines, and opening them through Polygraphy or pycuda."""
