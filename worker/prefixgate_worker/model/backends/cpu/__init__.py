"""The CPU path: float32 kernels in C, whose attention reads each shared prefix once, in place."""
