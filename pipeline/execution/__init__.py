"""Executing engines: the GPU, TensorRT's runtime, buffers, CUDA graphs and timing."""
