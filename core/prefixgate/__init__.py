"""The prefixgate client."""
