"""The CUDA path: Triton kernels over the paged KV memory, replayed from graphs."""
