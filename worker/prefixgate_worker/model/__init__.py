"""The model and its KV memory: the only package that imports torch."""
