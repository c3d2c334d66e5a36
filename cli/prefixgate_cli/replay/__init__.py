"""`prefixgate replay`: the hit rate that a fleet would reach on a trace."""
