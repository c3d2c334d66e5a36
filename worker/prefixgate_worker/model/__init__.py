"""The model and its KV memory: the only package that imports torch."""

import os

# These are read once, when torch loads or first uses them.
# oneDNN and its wrapper keep a compiled kernel for each matrix shape, 1,024 by default. Attention's
# shapes change with every prompt, so old kernels only take memory.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")
