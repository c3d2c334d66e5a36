"""Internal: the cache service. It knows which block is where, and what to evict."""
