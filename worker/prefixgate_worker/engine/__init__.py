"""Who runs in each step, and who gives way."""
