"""The CUDA path: Triton kernels over the paged pool, replayed from graphs."""
