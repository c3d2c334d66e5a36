"""Which block holds what, and for whom. Nothing here waits, or touches the KV itself."""
