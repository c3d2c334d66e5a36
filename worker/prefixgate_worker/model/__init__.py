"""The model and its KV memory: the only package that imports torch."""

import os

# These are read once, when torch loads or first uses them.
# oneDNN and its wrapper keep a compiled kernel for each matrix shape, 1,024 by default. The number
# of rows changes with every step, so old kernels only take memory.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")
# transformers would read every tensor ahead of its use, and hold twice the experts' weights.
os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
# An idle OpenMP thread spins 300,000 times by default, which takes milliseconds from the C kernels'
# own threads and from the other services. This many bridges the gap between two of torch's calls.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    os.environ.setdefault("KMP_BLOCKTIME", "0")  # The same for Clang's runtime.
