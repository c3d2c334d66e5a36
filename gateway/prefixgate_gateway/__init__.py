"""Internal: the gateway. It knows who asks, and turns text into tokens and back."""
