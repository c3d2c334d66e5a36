"""What a model's tokens cost."""

from typing import NamedTuple


class Rates(NamedTuple):
    """The price of one token of each kind, in picos."""

    input: int = 0
    cached_input: int = 0
    output: int = 0


class Bill(NamedTuple):
    """What a request's work comes to, in picos."""

    cost: int
    saved: int  # the cached tokens' discount


FREE = Rates()
