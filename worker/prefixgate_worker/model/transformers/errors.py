"""Why a model is refused."""

BYPASSES = "it has no attention that goes through transformers' AttentionInterface"


class Unservable(Exception):
    """Its message completes "model type X cannot be served: "."""
