"""`prefixgate explain`: why a log of requests misses the cache, and what would make it hit."""
