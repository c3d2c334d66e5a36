"""The native decoder, for the Llama family."""
