"""Why a model is refused."""


class Unservable(Exception):
    """Its message completes "model type X cannot be served: "."""
