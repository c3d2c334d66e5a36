"""The CPU path: float32 attention that reads the pool in place, and each shared prefix once."""
